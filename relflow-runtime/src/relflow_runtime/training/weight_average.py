"""A bias-corrected moving average of the weights, whose cost follows the batch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from relflow.growth import watch
from relflow.growth.table import MAX_WHOLE_VALUES, Table, extended, tables_in, touched, zeros_like

#: Early in a fit the weights move fast, and a plain average lags. So each step also scales the past by this power of
#: `1 - 1 / step`. At a decay of 0.99 the average then spans about 40 steps after 150, and 90 after 1,500.
_EARLY_FORGETTING = 2


class Average:
    """A weight's average is only brought up to date just before the weight changes, in closed form.

    So a table's untouched rows cost nothing, and a new row's average starts at the row itself.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.steps = 0
        self.means: dict[str, Tensor] = {}
        self.dense_since = 0
        self.rows_since: dict[str, Tensor] = {}  # (capacity,) the step that each row's mean stands at
        self._dense: dict[str, Tensor] = {}
        self._tables: dict[str, Table] = {}
        self._whole: dict[str, int] = {}  # for each small table, how many rows' means stand at `dense_since`
        self._swapped = False
        self._put_off: dict[str, watch.Watcher] = {}  # the large tables that count as swapped, but are not yet

    def follow(self, model: nn.Module) -> None:
        tables = {id(table.weight): table for table in tables_in(model)}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            self.means[name] = (self.means[name] if name in self.means else zeros_like(parameter)).to(parameter.device)
            if id(parameter) in tables:
                self._tables[name] = tables[id(parameter)]
                since = self.rows_since.get(name, torch.zeros(0, dtype=torch.float64)).to(parameter.device)
                self.rows_since[name], begun = since, int(since.count_nonzero())
                if name not in self._whole and (since[:begun] == self.dense_since).all():
                    self._whole[name] = begun
            else:
                self._dense[name] = parameter

    def before_step(self) -> None:
        if self.steps:
            self._catch_up_whole()
            for name in self._tables.keys() - self._whole.keys():
                if (gradient := (weight := self._tables[name].weight).grad) is not None:
                    self._catch_up_rows(name, touched(weight)[0] if gradient.is_sparse else None)
        self.steps += 1

    def swap(self) -> None:
        """Exchange the weights and their averages. A second call undoes it.

        Of a large table, only the rows that are looked up are averaged, until something else is asked of it.
        """
        if not self.steps:
            return
        self._swapped = not self._swapped
        self._catch_up_whole()
        for name, weight in self._dense.items():
            weight.data, self.means[name] = self.means[name], weight.data
        for name, table in self._tables.items():
            if name in self._put_off:
                watch.unwatch(table.weight, self._put_off.pop(name))
            elif self._swapped and table.is_large_and_lazy:
                self._put_off[name] = watch.Watcher(partial(self._swap_table, name), read=self._reader(name))
                watch.watch(table.weight, self._put_off[name])
            else:
                self._swap_table(name)

    def settle(self) -> None:
        """Finish a swap that will not be undone."""
        for name in list(self._put_off):
            watch.settle(self._tables[name].weight)

    def _swap_table(self, name: str) -> None:
        self._put_off.pop(name, None)
        if self._swapped and name not in self._whole:
            self._catch_up_rows(name, None)
        weight = self._tables[name].weight
        weight.data, self.means[name] = self.means[name], weight.data

    def _blend_factor(self, since: Any, steps: int) -> Any:
        """How far a mean from step `since` has moved towards a weight that has not changed after that step."""
        kept = self.decay ** (steps - since) * (1 - self.decay**since) / (1 - self.decay**steps)
        return 1 - kept * (since / steps) ** _EARLY_FORGETTING

    def _reader(self, name: str) -> watch.Reader:
        """A table's averages as they are now."""
        weight, (mean, since), steps = watch.unwatched(self._tables[name].weight), self._row_state(name), self.steps

        def averaged(rows: Tensor) -> Tensor:
            # NumPy does these few small steps with less overhead than torch.
            factor = self._blend_factor(since.index_select(0, rows).numpy(force=True)[:, None], steps)
            return mean.index_select(0, rows).lerp_(weight.index_select(0, rows), torch.from_numpy(factor).to(mean))

        return watch.Reader(averaged, lambda: since.nonzero()[:, 0])

    def _row_state(self, name: str) -> tuple[Tensor, Tensor]:
        capacity = len(self._tables[name].weight)
        self.means[name] = extended(self.means[name], capacity)
        self.rows_since[name] = extended(self.rows_since[name], capacity)
        return self.means[name], self.rows_since[name]

    @torch.no_grad()
    def _catch_up_rows(self, name: str, rows: Tensor | None) -> None:
        table, (mean, since) = self._tables[name], self._row_state(name)
        # A best state that has put off its copy reads these means, so it hears of a change first.
        if rows is None:
            watch.settle(table.weight)
            known = slice(table.size)
            mean[known].lerp_(table.weight[known], self._blend_factor(since[known], self.steps)[:, None].to(mean.dtype))
            since[known] = self.steps
        else:
            watch.announce_write(table.weight, rows)
            mean.index_copy_(0, rows, self._reader(name).rows(rows))
            since.index_fill_(0, rows, self.steps)

    @torch.no_grad()
    def _catch_up_whole(self) -> None:
        """The weights outside tables, and the small tables."""
        means, weights = [self.means[name] for name in self._dense], list(self._dense.values())
        for name, begun in list(self._whole.items()):
            table = self._tables[name]
            if (weight := table.weight).numel() > MAX_WHOLE_VALUES:
                self._write_since(name)
                del self._whole[name]
                continue
            if begun < table.size or self.means[name].shape != weight.shape:
                self.means[name] = extended(self.means[name], len(weight))
                self.means[name][begun : table.size], self._whole[name] = weight[begun : table.size], table.size
            means.append(self.means[name])
            weights.append(weight)
        if means:
            torch._foreach_lerp_(means, weights, self._blend_factor(self.dense_since, self.steps))
        self.dense_since = self.steps

    def _write_since(self, name: str) -> None:
        since = self.rows_since[name] = extended(self.rows_since[name], len(self._tables[name].weight))
        since[: self._whole[name]] = self.dense_since

    def state_dict(self) -> dict[str, Any]:
        for name in self._whole:
            self._write_since(name)
        return {name: getattr(self, name) for name in ("steps", "means", "dense_since", "rows_since")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
