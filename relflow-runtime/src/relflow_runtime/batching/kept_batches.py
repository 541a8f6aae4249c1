"""Keeps validation's encoded batches, which are the same every time."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from relflow.datatype.tensorfield import TensorFieldBase, tensors_of
from relflow.structs.packages import tensors_in
from relflow_runtime.batching.batch import Batch, Encoded
from relflow_runtime.batching.encoder import Encoder
from relflow_runtime.batching.grouped_fields import MAX_CACHED_BYTES

#: An item's place in its list, in the user's data and among all items.
_BYTES_PER_ITEM = 48


class KeptBatches:
    """The batches of the last whole pass, if they fit in `MAX_CACHED_BYTES`."""

    def __init__(self) -> None:
        self._batches: list[Batch[Encoded]] = []
        self._encoder: Encoder | None = None

    def replayed(
        self, encoder: Encoder, encode: Callable[[], Iterator[Batch[Encoded]]], count: int
    ) -> Iterator[Batch[Encoded]]:
        """The `count` batches that `encode` gives with this encoder."""
        if (earlier := self._encoder) and earlier.schema is encoder.schema and earlier.sources == encoder.sources:
            yield from map(_copied, self._batches)
            return
        self._batches, self._encoder, kept = [], None, []
        # A datatype's own resource may change as it learns.
        room = MAX_CACHED_BYTES if all(each is None for each in encoder.resources.values()) else -1
        for batch in encode():
            if (room := room - sum(map(_size, batch.parts))) >= 0:
                kept.append(_copied(batch))
            if len(kept) == count:  # Lightning does not ask for anything after the last.
                self._batches, self._encoder = kept, encoder
            yield batch


def _copied(batch: Batch[Encoded]) -> Batch[Encoded]:
    """A datatype's `bind` may write into the field that it is given."""

    def copy(field: TensorFieldBase) -> TensorFieldBase:
        return field.replace(**{name: value.clone() for name, value in tensors_of(field).items()})

    parts = [replace(part, fields={at: copy(field) for at, field in part.fields.items()}) for part in batch.parts]
    return Batch(parts, batch.origin)


def _size(part: Encoded) -> int:
    fields = sum(each.nbytes for field in part.fields.values() for each in tensors_in(tensors_of(field)))
    groups = sum(group.content.nbytes + group.valued.nbytes for group in part.groups)
    return fields + groups + _BYTES_PER_ITEM * sum(len(each.owner) for each in part.nesting.values())
