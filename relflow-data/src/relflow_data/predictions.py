"""What a saved and an exported model do alike as they predict: retain columns, join batches, and warn of drift."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.layouts import is_list
from relflow.arrow.summary import Summary
from relflow.errors import DataError, RelflowWarning, SchemaError, closest
from relflow.schema.nodes import RequestBase

#: The columns to copy into the output. A mapping is from their names there to their names in the data.
Retain: TypeAlias = str | Sequence[str] | Mapping[str, str] | None
Batch = TypeVar("Batch")

#: The members that every target has, whatever its datatype.
RESERVED = ("state", "inferred", "embedding")
_MOST_BATCHES = 16
_MOST_WARNINGS = 10


def retained_columns(retain: Retain, outputs: Collection[str] = ()) -> dict[str, str]:
    """From each retained column's name in the output to its name in the data."""
    names = [retain] if isinstance(retain, str) else () if retain is None else retain
    retained = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    for name in retained.keys() & set(outputs):
        problem = f"The retained column {name!r} has the name of an output. Rename it as you retain it:"
        raise SchemaError(
            f'{problem} retain={{"actual": "{retained[name]}"}}.',
            option="retain",
            command_message=f"{problem} --retain actual={retained[name]}.",
        )
    return retained


def absent_column(name: str, available: Iterable[str]) -> DataError:
    return DataError.of_option("retain", f"names {name!r}, but the data has no such column.{closest(name, available)}")


def joined(batches: Iterable[pa.Table]) -> pa.Table:
    tables = list(batches)
    if len(tables) == 1:
        return tables[0].combine_chunks()
    try:
        return pa.concat_tables(tables, promote_options="default").combine_chunks()
    except pa.ArrowException as error:
        raise DataError(
            f"The batches of output do not make one table ({error}). Give each column the same type in all."
        ) from error


class EvenSample(Generic[Batch]):
    """Keeps an even spread of the batches that pass, however many there turn out to be."""

    def __init__(self) -> None:
        self.kept: list[Batch] = []
        self._seen, self._stride = 0, 1

    def add(self, batch: Batch, copy: Callable[[Batch], Batch]) -> None:
        """What is kept is a `copy`, which holds on to no buffer of a stream."""
        if not self._seen % self._stride:
            self.kept.append(copy(batch))
            if len(self.kept) == _MOST_BATCHES:
                self.kept, self._stride = self.kept[::2], 2 * self._stride
        self._seen += 1


def summaries_of(predictions: pa.Table, targets: Iterable[RequestBase]) -> dict[str, Summary]:
    """By the target's address and the member's name, such as `/churns/probability`."""
    output, found = predictions.to_struct_array().combine_chunks(), dict[str, Summary]()
    for leaf in targets:
        values = output
        for node in (*reversed(leaf.ancestors[:-1]), leaf):
            values = pc.struct_field(values, [node.name])
            values = (values.flatten() if is_list(values.type) else values).drop_null()
        found |= {f"{leaf.address}/{name}": Summary.of(each, len(predictions)) for name, each in _members(values)}
    return found


def _members(outputs: pa.StructArray) -> Iterator[tuple[str, pa.Array]]:
    """The single values. If there are none, those in the first entry of each list, such as the best label."""
    own = {name: pc.struct_field(outputs, [name]) for name in outputs.type.names if name not in RESERVED}
    if single := {name: values for name, values in own.items() if not pa.types.is_nested(values.type)}:
        yield from single.items()
        return
    for name, values in own.items():
        if is_list(values.type) and pa.types.is_struct(values.type.value_type):
            first = pc.list_slice(values, 0, 1).flatten()
            yield from ((f"{name}/{member}", each) for member, each in _members(first))


def warn_of_drift(found: Mapping[str, Summary], training: Mapping[str, Summary]) -> None:
    """A warning for each field whose values are grossly unlike those of training."""
    notes = [f"{at}: {how}" for at, each in found.items() if at in training and (how := each.unlike(training[at]))]
    if len(notes) > _MOST_WARNINGS:
        notes[_MOST_WARNINGS - 1 :] = [f"{len(notes) - _MOST_WARNINGS + 1:,} more fields are unlike training's."]
    for note in notes:
        warnings.warn(note, RelflowWarning, stacklevel=3)
