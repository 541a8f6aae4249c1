"""Learned state that is not a tensor of fixed size, kept in `state_dict()` all the same."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn


def to_bytes(table: pa.Table) -> Tensor:
    """An Arrow table as a tensor of IPC bytes."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return torch.from_numpy(np.frombuffer(sink.getvalue(), dtype=np.uint8).copy())


def from_bytes(stored: Tensor) -> pa.Table:
    table = pa.ipc.open_stream(stored.cpu().numpy().tobytes()).read_all()
    table.validate(full=True)
    return table


class Stored(nn.Module, ABC):
    """A module whose state is the tensors that `store` names in `KEYS`."""

    KEYS: ClassVar[tuple[str, ...]]

    @abstractmethod
    def store(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def restore(self, *tensors: Tensor) -> None: ...

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in zip(self.KEYS, self.store(), strict=True)})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
    ) -> None:
        absent = [prefix + key for key in self.KEYS if prefix + key not in state_dict]
        missing.extend(absent)
        if not absent:
            self.restore(*(state_dict[prefix + key] for key in self.KEYS))
