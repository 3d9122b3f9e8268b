"""Defines the format of zip files."""

from anyrec.formats.base import RepairRequest, Salvage, SalvagedContainer, TreeFormat
from anyrec.formats.dialect import Container
from anyrec.storage.file import File
from anyrec.storage.inflated import compression_of
from anyrec.storage.naming import Naming

END_BYTES = 22  # of the last record, without a comment
MAX_COMMENT = 0xFFFF


class ZipFormat(TreeFormat[Container]):
    """Files that are stored or compressed one by one, with a list of them at the end."""

    name = "zip"
    naming = Naming(archives=(r".*\.zip",))

    def has_signature(self, start: bytes) -> bool:
        return start.startswith((b"PK\3\4", b"PK\5\6"))

    def may_be(self, file: File, start: bytes) -> bool:
        """Other bytes, such as a program that unpacks it, may precede a zip."""
        if not start or compression_of(start):
            return False
        if file.name.lower().endswith(".zip"):
            return b"PK\5\6" in file.read(max(0, file.size - END_BYTES - MAX_COMMENT))
        return file.peek(max(0, file.size - END_BYTES), 4) == b"PK\5\6"  # elsewhere it may end a value in the file

    def open(self, file: File) -> Container:
        from anyrec.formats.zip.reader import Zip

        return Zip(file)

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        from anyrec.formats.zip.reader import Zip

        return SalvagedContainer(Zip(file, request.report.lost))
