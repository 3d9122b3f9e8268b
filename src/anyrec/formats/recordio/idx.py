"""RecordIO's text index: one `key TAB offset` line per record."""

import codecs
import re
from collections.abc import Iterator

import numpy as np

from anyrec.errors import DataError
from anyrec.keys import ByteKeys, Keys, NumberKeys, as_number, decimals, gather, offsets_of
from anyrec.schema import Array
from anyrec.storage.file import File

BLOCK_BYTES = 4 << 20
LINES_AT_ONCE = 1 << 16
TAB = ord("\t")
NEWLINE = ord("\n")


def format_index(keys: Array, offsets: Array) -> Iterator[bytes]:
    """Yield the index's text, many lines at a time."""
    for start in range(0, len(keys), LINES_AT_ONCE):
        part = slice(start, start + LINES_AT_ONCE)
        pairs = np.stack([keys[part], offsets[part].astype(keys.dtype)], axis=1)
        yield b"%d\t%d\n" * len(pairs) % tuple(pairs.ravel().tolist())


def parse_index(file: File) -> tuple[Keys, Array]:
    """Return keys and offsets in line order. Keys are numbers if every one is spelled as Python spells an int."""
    blobs = [np.empty(0, np.uint8)]
    sizes = [np.empty(0, np.int64)]
    offsets = [np.empty(0, np.int64)]
    for text in _blocks(file):
        buffer = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(buffer == NEWLINE)
        tabs = np.flatnonzero(buffer == TAB)
        starts = np.append(0, ends[:-1] + 1)
        if len(tabs) != len(ends) or (tabs <= starts).any():
            raise _bad_line(file, text)
        numbers, valid = decimals(buffer, tabs + 1, ends)
        if not valid.all():
            raise _bad_line(file, text)
        blobs.append(gather(buffer, starts, tabs - starts))
        sizes.append(tabs - starts)
        offsets.append(numbers)
    keys = ByteKeys(np.concatenate(blobs), offsets_of(np.concatenate(sizes)))
    return numbered(keys), np.concatenate(offsets)


def numbered(keys: ByteKeys) -> Keys:
    """Return the keys as numbers, if that loses nothing: `007` is not 7."""
    numbers, plain = keys.as_numbers()
    if len(keys.blob):
        first_digits = keys.blob.take(keys.bounds[:-1], mode="clip")
        plain &= (first_digits != ord("0")) | (np.diff(keys.bounds) == 1)
    for row in np.flatnonzero(~plain):  # negative and very long numbers, or the first text key
        number = as_number(keys.at(int(row)))
        if number is None or b"%d" % number != keys.at(int(row)):
            return keys
        numbers[row] = number
    return NumberKeys(numbers)


def _blocks(file: File) -> Iterator[bytes]:
    """Yield whole lines, without blank ones and without the white space that editors add."""
    with file.stream() as stream:
        for text in iter(lambda: stream.read(BLOCK_BYTES), b""):
            text = (text + stream.readline(BLOCK_BYTES) + b"\n").removeprefix(codecs.BOM_UTF8)
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").strip() + b"\n"
            if b" " in text or b"\t\n" in text or b"\n\n" in text or b"\n\t" in text:
                text = b"".join(_tidy(line) for line in text.split(b"\n") if line.strip())
            if text.strip():
                yield text


def _tidy(line: bytes) -> bytes:
    line = line.strip()
    separator = b"\t" if b"\t" in line else None
    parts = line.split(separator)
    return b"\t".join([parts[0], *map(bytes.strip, parts[1:])]) + b"\n"


def _bad_line(file: File, text: bytes) -> DataError:
    line = next(line for line in text.split(b"\n") if not re.fullmatch(rb"[^\t]+\t\d{1,18}", line))
    return DataError(
        f"{file.name}: the line {line[:80]!r} is not `key TAB offset`. It may be binary or UTF-16, or its offset "
        "overflowed. Rebuild the index with `anyrec index`"
    )
