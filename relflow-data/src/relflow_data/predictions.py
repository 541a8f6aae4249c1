"""What a saved and an exported model do alike as they predict: retain columns, join batches, and warn of drift."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import pyarrow as pa

from relflow.arrow.summary import Summary
from relflow.errors import DataError, RelflowWarning, SchemaError, closest

#: The columns to copy into the output. A mapping is from their names there to their names in the data.
Retain: TypeAlias = str | Sequence[str] | Mapping[str, str] | None
Batch = TypeVar("Batch")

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


def warn_of_drift(found: Mapping[str, Summary], training: Mapping[str, Summary]) -> None:
    """A warning for each field whose values are grossly unlike those of training."""
    notes = [f"{at}: {how}" for at, each in found.items() if at in training and (how := each.unlike(training[at]))]
    if len(notes) > _MOST_WARNINGS:
        notes[_MOST_WARNINGS - 1 :] = [f"{len(notes) - _MOST_WARNINGS + 1:,} more fields are unlike training's."]
    for note in notes:
        warnings.warn(note, RelflowWarning, stacklevel=3)
