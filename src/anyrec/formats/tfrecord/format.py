"""Defines the format TFRecord."""

from collections.abc import Sequence

from anyrec.formats.base import Format
from anyrec.formats.dialect import Dialect
from anyrec.formats.salvage import RepairRequest, Salvage, SalvagedContainer
from anyrec.formats.tfrecord.reader import TfRecord, stated_size
from anyrec.storage.file import File
from anyrec.storage.naming import Naming


class TfRecordFormat(Format[TfRecord]):
    """Records end to end, each with checksums of its size and of its bytes."""

    name = TfRecord.format
    naming = Naming(archives=(r".*(\.(tfrecords?|tfrec|record)(\.gz|\.zlib|\.zz)?|-\d{5}-of-\d{5})",))

    def has_signature(self, start: bytes) -> bool:
        return stated_size(start) is not None

    def open(self, file: File) -> TfRecord:
        return TfRecord(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.shared.encoded import EncodedRecords
        from anyrec.formats.shared.raw import Raw
        from anyrec.formats.tfrecord.examples import Examples

        return [Examples(), EncodedRecords(), Raw()]

    def agree(self, containers: Sequence[TfRecord]) -> None:
        from anyrec.formats.tfrecord.examples import Agreement

        agreement = Agreement(containers)
        for container in containers:
            container.agreement = agreement

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        return SalvagedContainer(TfRecord(file, request.report.lost))
