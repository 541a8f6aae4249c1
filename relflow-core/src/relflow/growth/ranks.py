"""Agreement among the ranks of a running Trainer.

A process group can outlive a fit, and one rank may then predict alone. So ranks are only
consulted between `join` and `leave`.
"""

import pickle
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from relflow.errors import TrainingError
from relflow.growth.pipes import Pipes

Value = TypeVar("Value")

_FIRST_BYTES = 4096
_LENGTH_BYTES = 8
_PIPED_BYTES = 2**22

_size = 1
_pipes: Pipes | None = None


def connect(pipes: Pipes | None) -> None:
    """Talk through `pipes`, and not through the process group, until `leave`."""
    global _pipes  # noqa: PLW0603
    _pipes = pipes


def join(size: int) -> None:
    global _size  # noqa: PLW0603
    _size = size


def leave() -> None:
    join(1)
    connect(None)


def size() -> int:
    return _size


def own() -> int:
    """This process's place in what `gather` returns."""
    return dist.get_rank() if _size > 1 else 0


def gather(value: Value) -> list[Value]:
    """Every rank's `value`, in rank order; `[value]` in one process. All ranks must call it together."""
    if _size == 1:
        return [value]
    try:
        messages = (_through_group if _pipes is None else _pipes.exchange)(pickle.dumps(value, 5))
    except (RuntimeError, EOFError, OSError) as error:
        raise TrainingError(
            f"Another rank has stopped or cannot be reached. Look for its error. ({error!r})"
        ) from error
    return [pickle.loads(message) for message in messages]


def _through_group(pickled: bytes) -> list[bytes]:
    """`all_gather_object` sends the lengths first, and takes 2.3 ms over gloo. Sent together, most take 1.2 ms."""
    message = len(pickled).to_bytes(_LENGTH_BYTES) + pickled
    parts = _exchange(message[:_FIRST_BYTES], _FIRST_BYTES)
    left = _LENGTH_BYTES + max(int.from_bytes(part[:_LENGTH_BYTES]) for part in parts) - _FIRST_BYTES
    if left > 0:
        parts = [part + rest for part, rest in zip(parts, _exchange(message[_FIRST_BYTES:], left), strict=True)]
    return [part[_LENGTH_BYTES:] for part in parts]


def _exchange(message: bytes, length: int) -> list[bytes]:
    """Every rank's `message`, padded to `length`."""
    own = torch.frombuffer(bytearray(message.ljust(length)), dtype=torch.uint8)
    own = own.cuda() if dist.get_backend() == "nccl" else own
    parts = [torch.empty_like(own) for _ in range(_size)]
    dist.all_gather(parts, own)
    return [part.cpu().numpy().tobytes() for part in parts]


def through_pipes(values: Tensor) -> bool:
    """Whether `mean` uses the pipes. There each rank reads all the others' values, which does not suit many."""
    return _pipes is not None and values.dtype == torch.float32 and values.nbytes * _size <= _PIPED_BYTES


def mean(values: Tensor) -> Tensor:
    """The mean of every rank's `values`, which it may overwrite."""
    if not through_pipes(values):
        dist.all_reduce(values.div_(_size))
        return values
    first, *rest = gather(values.numpy())
    return torch.from_numpy(sum(rest, first)).div_(_size)


def concatenate(rows: Tensor, sizes: list[int]) -> Tensor:
    """Every rank's `rows`, in rank order, where `sizes` says how many each has."""
    if _pipes is not None:
        return torch.cat([torch.from_numpy(part) for part in gather(rows.numpy())])
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded)
    return torch.cat([part[:count] for part, count in zip(parts, sizes, strict=True)])
