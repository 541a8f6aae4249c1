"""Whether two outputs, tensors or learned states are the same, and if not, where they differ."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

Columns = dict[str, pa.Array]
ROUNDING = 1e-4


def require(holds: object, problem: str) -> None:
    """Not `assert`, which `python -O` removes."""
    if not holds:
        raise AssertionError(problem)


def columns_of(table: pa.Table) -> Columns:
    """Every innermost array by its path, and the lengths of every list."""

    def walk(path: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
        if pa.types.is_struct(array.type):
            for member, child in zip(array.type, array.flatten(), strict=True):
                yield from walk(f"{path}.{member.name}", child)
        elif hasattr(array, "value_lengths") and not pa.types.is_map(array.type):
            yield f"the length of {path}", array.value_lengths()
            yield from walk(path, array.flatten())
        else:
            yield path, array

    return dict(pair for name in table.column_names for pair in walk(name, table[name].combine_chunks()))


def _quantities(array: pa.Array) -> np.ndarray | None:
    if pa.types.is_duration(array.type) or pa.types.is_timestamp(array.type):
        array = array.cast(pa.int64())
    elif not pa.types.is_floating(array.type):
        return None
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def same_output(found: pa.Table, expected: pa.Table, reference: Columns, when: str) -> None:
    """Equal but for rounding, which is judged against the size of each member in `reference`."""
    require(found.schema == expected.schema, f"{when}, the output has the type {found.schema}, not {expected.schema}.")
    for (path, ours), theirs in zip(columns_of(found).items(), columns_of(expected).values(), strict=True):
        first, second, typical = map(_quantities, (ours, theirs, reference.get(path, theirs)))
        if first is None or second is None or typical is None or len(first) != len(second):
            equal = ours.equals(theirs)
        else:
            size = np.abs(np.nan_to_num(typical)).max(initial=1.0)
            equal = np.allclose(first, second, rtol=ROUNDING, atol=ROUNDING * size, equal_nan=True)
        if not equal:
            raise AssertionError(f"{when}, {path} is {ours.to_pylist()!r:.200}, not {theirs.to_pylist()!r:.200}.")


def close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found.cpu(), expected.cpu(), ROUNDING, ROUNDING)


def fingerprints(model: nn.Module) -> dict[str, int]:
    """A checksum of each tensor of the learned state, which spares keeping a copy of a large one."""

    def checksum(tensor: Tensor) -> int:
        flat = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(flat.view(torch.uint8).numpy().data)

    return {name: checksum(tensor) for name, tensor in model.state_dict().items()}


def same_state(found: Mapping[str, int], expected: Mapping[str, int], when: str) -> None:
    changed = sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name))
    require(not changed, f"{when}, the learned state differs in {', '.join(changed[:5])}.")
