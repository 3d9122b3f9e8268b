"""What shows in a tar itself that anyrec wrote it, and that it is misread without its sidecar."""

import tarfile
from contextlib import suppress

import numpy as np

from anyrec.codecs.image_files import file_type, header, orientation
from anyrec.errors import DataError
from anyrec.formats.tar.index import BLOCK, END_BYTES
from anyrec.formats.tar.reader import OWNER, Tar
from anyrec.layouts.names import is_image
from anyrec.metadata.table import SIDECAR_SUFFIX

MARK = "__anyrec__"  # a member that says that the sidecar is needed; WebDataset passes over such names


def header_of(name: str, size: int, owner: str = OWNER) -> bytes:
    """Return a member's header as anyrec writes it."""
    member = tarfile.TarInfo(name)
    member.size = size
    member.uname = owner
    return member.tobuf(tarfile.PAX_FORMAT)


def refuse_lost_sidecar(tar: Tar) -> None:
    """Raise if a tar without metadata would lose its masks or its EXIF setting. A repair reports that as lost."""
    if not len(tar) or not tar.remember("needs its sidecar", lambda: np.array([_needs_sidecar(tar)]))[0]:
        return
    problem = (
        f"anyrec wrote {tar.file.name}, but {tar.file.basename}{SIDECAR_SUFFIX}, which says which fields are masks "
        "and whether EXIF orientation applies, is missing"
    )
    if tar.lost is None:
        raise DataError(
            f'{problem}. Put it beside the file, or pass dialect="archive" (--dialect archive) for the bare members, '
            "with masks=, roles= and exif= as they need"
        )
    tar.lost.append(f"the settings: {problem}")


def _needs_sidecar(tar: Tar) -> bool:
    if MARK.encode() in tar.keys.stored():
        return True
    name = tar.keys.at(0).decode(errors="surrogateescape")
    size = int(tar.index["sizes"][0])
    if tar.lost:  # the mark comes last, so it may be gone
        is_in_doubt = _starts_with(tar, header_of(name, size))
    else:
        is_in_doubt = _ends_as_release_0_2(tar, name) and _starts_with(tar, header_of(name, size, owner=""))
    return is_in_doubt and any(_may_have_settings(tar, row) for row in range(len(tar)))


def _starts_with(tar: Tar, start: bytes) -> bool:
    return tar.file.peek(0, len(start)) == start


def _ends_as_release_0_2(tar: Tar, first_name: str) -> bool:
    """That release left no marks. Its headers are `tarfile`'s, which unlike it fills the last record."""
    end = int(tar.index["offsets"][-1] + tar.index["sizes"][-1])
    has_bare_end = tar.file.size == end + -end % BLOCK + END_BYTES
    return has_bare_end and (tar.file.size % tarfile.RECORDSIZE > 0 or "%2E" in first_name)


def _may_have_settings(tar: Tar, row: int) -> bool:
    """Tell whether a member may be a mask, or is a picture that EXIF orientation would turn."""
    name = str(tar.keys[row])
    if name.count(".") > 1:  # a field other than `image`
        return is_image(name) or name.endswith(".npy")
    data = tar.read(np.array([row]))[0]
    with suppress(DataError):
        return bool(file_type(data)) and (orientation(data) != 1 or header(data).mode == "P")
    return False
