"""What a model remembers of its last fit. It stands apart from the steps, which must load without torch."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from torch import nn

from relflow.arrow.layouts import plain
from relflow.arrow.summary import Summary
from relflow.errors import SchemaError
from relflow.growth.extra_state import from_bytes, to_bytes
from relflow_data.steps import Step, Steps, StepsOrDone


def _as_it_is(table: pa.Table) -> pa.Table:
    return table


#: Stands for all of a model's steps where the rows have been through them.
_ALREADY_RUN = Step("preprocess", _as_it_is, (), "already run", keeps_rows=True)


class TrainedWith(nn.Module):
    """The names of the steps that the last fit ran, and the columns that it read. A state may lack both.

    The summary and the provenance are stored in a model's header, and not in its state.
    """

    names: tuple[str, ...] = ()
    columns: pa.Schema = pa.schema([])

    def __init__(self) -> None:
        super().__init__()
        self.summary: dict[str, Summary] = {}
        self.provenance: dict[str, Any] = {}

    def resolve(self, given: StepsOrDone) -> Steps:
        """The steps to run. False says that the rows have been through them."""
        if given is False:
            return _ALREADY_RUN if self.names else None
        return given

    def lacking(self, steps: Sequence[Step]) -> bool:
        if _ALREADY_RUN in steps:
            return False
        given = iter(step.name for step in steps)
        return not all(name in given for name in self.names)

    def require(self, steps: Sequence[Step]) -> None:
        if self.lacking(steps):
            problem = (
                f"The model was trained with the preprocess steps {list(self.names)}, and is now given "
                f"{[step.name for step in steps] or 'none'}. Pass the same ones, in order, as"
            )
            raise SchemaError(
                f"{problem} preprocess=.", option="preprocess", command_message=f"{problem} --preprocess."
            )

    def as_stored(self) -> "TrainedWith":
        """A copy with the plain types that a saved model has."""
        stored, types = TrainedWith(), {column.name: plain(pa.nulls(0, column.type)).type for column in self.columns}
        stored.names, stored.columns = self.names, pa.schema(types)
        return stored

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        described = self.as_stored().columns.with_metadata({"steps": json.dumps(self.names)})
        destination[prefix + "schema"] = to_bytes(pa.Table.from_batches([], described))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        self.names, self.columns = (), pa.schema([])
        if (stored := state_dict.get(prefix + "schema")) is not None:
            described = from_bytes(stored).schema
            self.names, self.columns = tuple(json.loads(described.metadata[b"steps"])), described.remove_metadata()
