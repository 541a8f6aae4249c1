"""Checks on what a datatype returns, so that a mistake is reported with the plugin's name."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from relflow.datatype.tensorfield import TensorFieldBase
from relflow.errors import DataError, PluginError, RelflowError
from relflow.growth.labels import Labels
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Parcel, tensors_in
from relflow.tokens import VALUED


def fault(leaf: RequestBase, problem: str) -> PluginError:
    return leaf.extension.fault(problem, leaf.address)


class calling:  # noqa: N801
    """Name the plugin in whatever escapes it. A ValueError from a component that `reads_data` is a refusal of it."""

    def __init__(self, leaf: RequestBase, component: str, *, reads_data: bool = False) -> None:
        self.leaf, self.component, self.reads_data = leaf, component, reads_data

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, RelflowError):
            return
        if self.reads_data and isinstance(error, ValueError):
            origin = f"{self.component} of datatype {self.leaf.extension.name!r}"
            raise DataError.at(self.leaf.address, f"{error} (from {origin})") from error
        raise fault(self.leaf, f"{self.component} raised {type(error).__name__}: {error}") from error


def _shape(value: Any) -> str:
    return f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"the type {type(value).__name__}"


def leading(leaf: RequestBase, what: str, content: Any, shape: tuple[int, ...]) -> None:
    for tensor in tensors_in(content):
        if not isinstance(tensor, Tensor) or tensor.shape[: len(shape)] != shape:
            raise fault(leaf, f"{what} has {_shape(tensor)}. Return tensors whose shape starts with {shape}.")


def tensorfield(leaf: RequestBase, field: Any, shape: tuple[int, ...], component: str) -> None:
    if not isinstance(field, TensorFieldBase):
        raise fault(leaf, f"{component} returned {type(field).__name__}. Return the TensorField.")
    if not isinstance(field.targets, TensorDictBase) or not {"state", "content"} <= set(field.targets.keys()):
        raise fault(leaf, f"{component} gave wrong targets. Pass a TensorDict of 'state' and 'content'.")
    exact = {name: getattr(field, name) for name in ("state", "present", "trainable", "inferred")}
    for name, tensor in (*exact.items(), ("targets['state']", field.targets["state"])):
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            raise fault(leaf, f"{name} from {component} has {_shape(tensor)}. Give a tensor of the shape {shape}.")
    if field.held is not None and not (
        isinstance(field.held, tuple) and isinstance(getattr(field, "labels", None), Labels)
    ):
        raise fault(leaf, f"{component} gave a wrong `held`. Pass held=(positions, ids), and the Labels as labels=.")
    leading(leaf, f"content from {component}", field.content, shape)
    leading(leaf, f"targets['content'] from {component}", field.targets["content"], shape)


def held(leaf: RequestBase, field: TensorFieldBase, places: Any) -> None:
    if (field.state.numpy().ravel()[places] != VALUED).any():
        raise fault(leaf, "held has a position whose input has no value. Take it from `input`, never from the answers.")


def score(leaf: RequestBase, payload: Any, member: str | None, shape: tuple[int, ...]) -> Tensor:
    found = payload.get(member, None) if isinstance(payload, TensorDictBase) and isinstance(member, str) else None
    if not isinstance(found, Tensor) or found.shape != shape:
        raise fault(
            leaf,
            f"Decoder.score_member is {member!r:.80}, but the result of decode has no such member with one number "
            f"for each position. Return one of the shape {shape}, or set score_member to None.",
        )
    return found


def linear_group(leaf: RequestBase, features: Any, weights: Any, shape: tuple[int, ...], width: int) -> None:
    if not isinstance(features, Tensor) or features.ndim != 3 or features.shape[::2] != shape:
        raise fault(leaf, f"Group.features gave {_shape(features)}. Return (fields, features, items).")
    if not isinstance(weights, Tensor) or weights.shape != (*features.shape[:2], width):
        raise fault(leaf, f"Group.weights gave {_shape(weights)}. Return the shape {(*features.shape[:2], width)}.")


def parcel(leaf: RequestBase, result: Any, count: int, width: int) -> None:
    if not isinstance(result, Parcel):
        raise fault(leaf, f"Embedder.forward returned {type(result).__name__}. Return a Parcel.")
    if not isinstance(result.payload, Tensor) or result.payload.shape != (count, width):
        raise fault(
            leaf,
            f"the payload from Embedder.forward has {_shape(result.payload)}. "
            f"Return (present_count, d_model), here {(count, width)}.",
        )
    if not isinstance(result.present, Tensor) or result.present.shape != (count,) or result.present.dtype != torch.bool:
        raise fault(leaf, f"present from Embedder.forward must be a Boolean tensor of the shape {(count,)}.")
    if (result.origin, result.destination) != (leaf.address, leaf.parent.address):
        raise fault(
            leaf,
            f"Embedder.forward routed its Parcel from {result.origin} to {result.destination}. "
            f"Use origin=address and destination={leaf.parent.address}, the parent's address.",
        )
