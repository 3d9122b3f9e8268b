"""A read-only format as another package would write it, with anyrec's public names alone.

After the signature, each record is a header (the sizes of its key and body, and the body's CRC), a key and a body.
A body is a label in one byte, and an image file.
"""

import struct
import zlib

import anyrec

SIGNATURE = b"TOY1"
HEADER = struct.Struct("<HII")


class ToyRecords(anyrec.Records):
    format = "toy"

    def __init__(self, file: anyrec.File):
        super().__init__(file)
        self.names = []
        self.bodies = []
        self.end = len(SIGNATURE)
        while self.end + HEADER.size <= file.size:
            key_size, size, checksum = HEADER.unpack(file.read(self.end, HEADER.size))
            offset = self.end + HEADER.size + key_size
            if offset + size > file.size:
                break
            self.names.append(file.read(offset - key_size, key_size))
            self.bodies.append((offset, size, checksum))
            self.end = offset + size

    def __len__(self):
        return len(self.bodies)

    def list_keys(self):
        return self.names

    def read(self, rows):
        return [self._body(row) for row in rows]

    def _body(self, row):
        offset, size, checksum = self.bodies[row]
        body = self.file.read(offset, size)
        if zlib.crc32(body) != checksum:
            raise anyrec.DataError(f"{self.location(row)} fails its checksum")
        return body


def decode(body):
    return {"image": anyrec.Picture(body[1:]), "label": body[0]}


class Labelled(anyrec.Dialect):
    name = "labelled"
    version = 1

    def detect(self, records):
        return anyrec.Evidence(anyrec.Strength.FALLBACK, "all toys are alike")

    def open(self, records, options):
        return anyrec.RecordSource(records, decode)


class ToyFormat(anyrec.Format):
    name = ToyRecords.format
    naming = anyrec.Naming(suffixes=("toy",))

    def has_signature(self, start):
        return start.startswith(SIGNATURE)

    def open(self, file):
        return ToyRecords(file)

    def dialects(self):
        return [Labelled()]

    def check(self, records, options):
        if records.end != records.file.size:
            yield f"{records.file.name} is cut short at offset {records.end}"
