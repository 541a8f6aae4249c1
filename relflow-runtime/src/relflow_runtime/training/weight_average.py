"""A bias-corrected moving average of the weights, whose cost follows the batch."""

from typing import Any

import torch
from torch import Tensor, nn

from relflow.growth.table import Table, extended, tables_in, touched

#: A table with no more values than this is averaged whole, which is faster than picking its rows.
_MAX_DENSE_VALUES = 2**19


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

    def follow(self, model: nn.Module) -> None:
        tables = {id(table.weight): table for table in tables_in(model)}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            self.means[name] = self.means.get(name, torch.zeros_like(parameter)).to(parameter.device)
            if id(parameter) in tables:
                self._tables[name] = tables[id(parameter)]
                since = self.rows_since.get(name, torch.zeros(0, dtype=torch.float64)).to(parameter.device)
                self.rows_since[name], begun = since, int(since.count_nonzero())
                if name not in self._whole and (since[:begun] == self.dense_since).all():
                    self._whole[name] = begun
            else:
                self._dense[name] = parameter

    def before_step(self) -> None:
        self._catch_up(everything=False)
        self.steps += 1

    def swap(self) -> None:
        """Exchange the weights and their averages. A second call undoes it."""
        if not self.steps:
            return
        self._catch_up(everything=True)
        for name, weight in {**self._dense, **{name: table.weight for name, table in self._tables.items()}}.items():
            weight.data, self.means[name] = self.means[name], weight.data

    def _blend_factor(self, since: Any) -> Any:
        """How far a mean from step `since` has moved towards a weight that has not changed after that step."""
        return 1 - self.decay ** (self.steps - since) * (1 - self.decay**since) / (1 - self.decay**self.steps)

    @torch.no_grad()
    def _catch_up(self, everything: bool) -> None:
        if not self.steps:
            return
        means, weights = [self.means[name] for name in self._dense], list(self._dense.values())
        for name, begun in list(self._whole.items()):
            table = self._tables[name]
            if (weight := table.weight).numel() > _MAX_DENSE_VALUES:
                self._write_since(name)
                del self._whole[name]
                continue
            if begun < table.size or self.means[name].shape != weight.shape:
                self.means[name] = extended(self.means[name], len(weight))
                self.means[name][begun : table.size], self._whole[name] = weight[begun : table.size], table.size
            means.append(self.means[name])
            weights.append(weight)
        if means:
            torch._foreach_lerp_(means, weights, self._blend_factor(self.dense_since))
        self.dense_since = self.steps
        for name in self._tables.keys() - self._whole.keys():
            table = self._tables[name]
            weight, gradient = table.weight, table.weight.grad
            mean = self.means[name] = extended(self.means[name], len(weight))
            since = self.rows_since[name] = extended(self.rows_since[name], len(weight))
            if everything or (gradient is not None and not gradient.is_sparse):
                known = slice(table.size)
                mean[known].lerp_(weight[known], self._blend_factor(since[known])[:, None].to(mean.dtype))
                since[known] = self.steps
            elif gradient is not None:
                rows = touched(weight)[0]
                factor = self._blend_factor(since[rows])[:, None].to(mean.dtype)
                mean.index_copy_(0, rows, mean.index_select(0, rows).lerp_(weight.index_select(0, rows), factor))
                since[rows] = self.steps

    def _write_since(self, name: str) -> None:
        since = self.rows_since[name] = extended(self.rows_since[name], len(self._tables[name].weight))
        since[: self._whole[name]] = self.dense_since

    def state_dict(self) -> dict[str, Any]:
        for name in self._whole:
            self._write_since(name)
        return {name: getattr(self, name) for name in ("steps", "means", "dense_since", "rows_since")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
