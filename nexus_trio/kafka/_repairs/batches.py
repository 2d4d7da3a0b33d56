"""Reading the batches that Kafka's own client reads, and that aiokafka raises at for ever."""

from collections.abc import Iterator
from typing import Any

from aiokafka import errors
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy


class Batches(PartitionRecords):  # type: ignore[misc]
    """One partition's part of an answer."""

    _raw: bytes | None
    _records_iterator: Any

    @classmethod
    def take_over(cls, plain: Any, raw: bytes) -> None:
        plain.__class__, plain._raw = cls, raw

    def __next__(self) -> Any:
        try:
            return next(self._records_iterator)
        except StopIteration:
            self._records_iterator = None
            raise
        except (UnicodeDecodeError, errors.CorruptRecordException) as error:
            if self._raw is None or not isinstance(error.__cause__ or error, UnicodeDecodeError):
                raise
        # A header's name need not be UTF-8. Only the slow reader can be made to put up with that.
        self._records, self._raw = _LenientBatches(self._raw, self.next_fetch_offset), None
        self._records_iterator = self._unpack_records()
        return next(self)

    def _contains_abort_marker(self, batch: Iterator[Any]) -> bool:
        """Compaction empties the marker of a transaction that has no records left."""
        marker = next(batch, None)
        return marker is not None and ControlRecord.parse(marker.key) == ABORT_MARKER

    def close(self) -> None:
        """Its reader refers back to it, so only the garbage collector would free its bytes."""
        if self._records_iterator is not None:
            self._records_iterator.close()


class RawBatches(Batches):
    """Gives records as they are parsed, without a `ConsumerRecord` for each, which costs more."""

    def _consumer_record(self, name: Any, record: Any) -> Any:
        return record


class _LenientBatches(_MemoryRecordsPy):  # type: ignore[misc]
    def __init__(self, raw: bytes, offset: int) -> None:
        super().__init__(raw)
        while self.has_next() and self._ends_by(offset):
            self._cache_next()

    def _ends_by(self, offset: int) -> bool:
        return bool(_MemoryRecordsPy(self._next_slice).next_batch().next_offset <= offset)

    def next_batch(self) -> Any:
        raw, batch = self._next_slice, super().next_batch()
        return _LenientBatch(raw) if raw[self.MAGIC_OFFSET] >= 2 else batch


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytearray

    def __iter__(self) -> Any:
        super().__iter__()  # decompresses
        self._buffer = _LenientBytes(self._buffer)
        return self


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _LenientBytes(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "backslashreplace") -> str:
        return super().decode(encoding, errors)
