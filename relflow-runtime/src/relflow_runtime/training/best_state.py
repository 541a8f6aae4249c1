"""Keeps a model's state as it was at its best validation, at a cost that follows the batches and not the labels."""

import torch
from torch import Tensor, nn

from relflow import signals
from relflow.growth import watch
from relflow.growth.table import Table, tables_in, zeros_like
from relflow.growth.vocabulary import Snapshot, WithoutVocabularies

#: Rows are put back so many at a time, which bounds the temporary tensors.
_ROWS_AT_ONCE = 1_024


class _KeptRows:
    """A large table's rows as they are now. Each is copied only when it is about to change."""

    def __init__(self, table: Table) -> None:
        self._weight, self._size = table.weight, table.size
        self._rows, self._reader = watch.unwatched(self._weight), watch.reader(self._weight)
        self._unchanged = torch.ones(len(self._weight), dtype=torch.bool, device=self._weight.device)
        self._copies: list[tuple[Tensor, Tensor]] = []  # slots, and their rows
        self._whole: Tensor | None = None
        self._watcher = watch.Watcher(self._copy_all, self._copy)
        watch.watch(self._weight, self._watcher)

    def _copy(self, slots: Tensor) -> None:
        if len(slots := slots.masked_select(self._unchanged.index_select(0, slots))):
            self._unchanged.index_fill_(0, slots, False)
            self._copies.append((slots, self._reader.rows(slots)))

    def _copy_all(self, in_place: bool = False) -> None:
        whole = self._rows if in_place else zeros_like(self._rows).copy_(self._rows)
        for slots in self._reader.differing().split(_ROWS_AT_ONCE):
            whole.index_copy_(0, slots, self._reader.rows(slots))
        for slots, rows in self._copies:
            whole.index_copy_(0, slots, rows)
        whole[self._size :] = 0  # These rows were spare.
        self._whole, self._copies = whole if in_place else whole.cpu(), []
        del self._rows, self._reader  # They would hold on to the rows of a table that has grown.

    def tensor(self, in_place: bool) -> Tensor:
        """`in_place` lets it overwrite the table's own rows, and not copy them."""
        if self._whole is None:
            self.release()
            self._copy_all(in_place)
        assert self._whole is not None
        return self._whole

    def release(self) -> None:
        watch.unwatch(self._weight, self._watcher)
        # The watcher refers back to this, which would keep the copies until the next garbage collection.
        self._watcher = watch.Watcher(lambda: None)


class BestState:
    """Nothing, or what `state_dict()` would have given at the last call of `keep`."""

    def __init__(self, state: dict[str, Tensor] | None = None) -> None:
        self._tensors = state
        self._rows: dict[str, _KeptRows] = {}  # by key. Tables that share their rows have the same one.
        self._vocabularies: dict[str, Snapshot] = {}  # by the prefix of their keys

    def __bool__(self) -> bool:
        return self._tensors is not None

    def keep(self, model: nn.Module) -> None:
        state = WithoutVocabularies()
        model.state_dict(destination=state, keep_vars=True)
        snapshots = {at: each.snapshot(self._vocabularies.get(at)) for at, each in state.vocabularies.items()}
        self.forget()
        large = {id(table.weight): table for table in tables_in(model) if table.is_large_and_lazy}
        kept = {weight: _KeptRows(table) for weight, table in large.items()}
        self._rows = {key: kept[id(value)] for key, value in state.items() if id(value) in kept}
        self._vocabularies = snapshots
        self._tensors = {
            key: value.detach().to("cpu", copy=True) for key, value in state.items() if key not in self._rows
        }

    def state_dict(self, in_place: bool = False) -> dict[str, Tensor] | None:
        """The whole state, which takes time in proportion to its size.

        `in_place` spares that time: it overwrites each large table of the model, and gives the table's own rows.
        """
        if self._tensors is None:
            return None
        state = self._tensors | {key: rows.tensor(in_place) for key, rows in self._rows.items()}
        for prefix, snapshot in self._vocabularies.items():
            state |= snapshot.state_dict(prefix)
        return state

    def restore(self, model: nn.Module) -> None:
        """Give the model this state, which is then forgotten."""
        with signals.postponed():  # Half-written rows could not be put right.
            if (state := self.state_dict(in_place=True)) is not None:
                model.load_state_dict(state)
            self.forget()

    def forget(self) -> None:
        for rows in self._rows.values():
            rows.release()
        self._tensors, self._rows, self._vocabularies = None, {}, {}
