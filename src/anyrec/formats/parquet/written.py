"""Opens the columns of Parquet files that anyrec wrote, with their sidecar or without it."""

from anyrec.codecs.image_files import file_type
from anyrec.errors import DataError, FormatError
from anyrec.formats.columns import (
    HUB_METADATA,
    ColumnsDialect,
    ColumnSource,
    features_of,
    files_in_group,
    files_of,
    values_of,
)
from anyrec.formats.members import role_of_pictures
from anyrec.formats.parquet.reader import Parquet, reading
from anyrec.metadata import SIDECAR_SUFFIX, Manifest
from anyrec.schema import Options
from anyrec.sources.base import Source


class ParquetColumns(ColumnsDialect):
    """Also knows the files that have lost their sidecar."""

    def unsettled_images(self, container: Parquet) -> list[str]:
        return _unsettled_images(container)


def _unsettled_images(container: Parquet) -> list[str]:
    """Name the image columns of a file by anyrec 0.2, whose masks and EXIF setting were in its sidecar alone.

    Unlike `datasets`, that declared only images and classes, and wrote neither dictionaries nor statistics.
    """
    if list(container.schema.metadata or {}) != [HUB_METADATA] or not len(container):
        return []
    with reading(container.file.name):
        features = features_of(container)
        kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
        images = [name for name in container.schema.names if kinds.get(name) == "Image"]
        if not images or not set(kinds.values()) <= {"Image", "ClassLabel"}:
            return []
        chunks = container.chunks(0, container.leaves(images))
        if any(chunk.has_dictionary_page or chunk.is_stats_set for chunk in chunks):
            return []
    return images


def check_knows_masks(container: Parquet, options: Options) -> None:
    """Refuse a file whose lost sidecar may have named masks that would now be read as images."""
    for name in _unsettled_images(container):
        if options.roles or name == "image" or name not in (options.fields or [name]):
            continue
        files = files_in_group(container, name, 0)
        if role_of_pictures(name, files) != "mask" and set(map(file_type, files)) != {"jpg"}:
            raise FormatError(
                f"{container.file.name} lacks its {SIDECAR_SUFFIX} file, which alone tells whether {name!r} holds "
                f"masks. Put that back beside it, or name all masks, as in masks=[{name!r}] (--masks {name}). "
                "If there are none, pass dialect='columns' (--dialect columns)"
            )


def written_fields(container: Parquet, manifest: Manifest) -> Source:
    """Open the columns that anyrec wrote. Files come as their bytes."""
    if container.file.size != manifest.data_bytes:
        raise DataError(f"{container.file.name} is not the file that its .anyrec describes; remove that, or restore it")
    container.checks_pages = False  # each value has its own checksum, so a flipped bit costs no whole page
    fields = manifest.inline_fields.values()
    converters = {field.name: files_of if field.kind in ("picture", "bytes") else values_of for field in fields}
    return ColumnSource(container, {field.name: field.as_field() for field in fields}, converters)
