"""How a datatype joins an exported model: what a scorer reads for it, and its arithmetic as a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from torch import nn

from relflow.address import Address
from relflow.datatype.graph import Graph, Symbol
from relflow.datatype.labels import TableEmbedder
from relflow.datatype.model_view import ModelView
from relflow.datatype.pointer import Pointer
from relflow.datatype.residual_block import GatedBlock
from relflow.datatype.simple import LinearEmbedder, embeds_as
from relflow.growth.table import Table
from relflow.growth.vocabulary import Vocabulary
from relflow.tokens import Tokens

#: A growing vocabulary, or a fixed tuple of strings or of integers.
Choices: TypeAlias = Vocabulary | tuple[Any, ...]
Keys: TypeAlias = str | Sequence[str]
_LARGEST = float(np.finfo(np.float64).max)
_ACTIVATIONS: dict[type, str] = {nn.ReLU: "Relu", nn.Tanh: "Tanh", nn.Sigmoid: "Sigmoid"}


class Leaves(Protocol):
    """What a Source needs of the export as a whole."""

    salt: int

    def vocabulary(self, labels: Choices) -> int: ...
    def referred(self, source: "Source", address: str) -> "Source": ...


class Source:
    """One field's values in a graph. Each method has the scorer read them in one way, and check them.

    A result has a row for each item of the field's branch, with zeros or the slot -1 where there is no value.
    `member` is a key of a struct, or several that lead into nested ones. `reason` ends the sentence that refuses a
    value, as for `field.require`. However often it is asked for, each way is read once.

    Attributes:
        address: The field's address.
        graph: The graph that is being recorded.
        state: `(items,)` Tokens. Assign to it to give some positions another state.
        count: The number of items, as a size.
        salt: What `Context.salt` is outside training.
        held: The slots that the field holds, and the item of each. Reading labels of its own vocabulary sets it.
        measures: For an embedder that `binds_measures`, assign `(items,)` slots and a list of `(items,)` numbers.
    """

    def __init__(
        self,
        leaves: Leaves,
        address: str,
        state: Symbol,
        count: Symbol,
        axis: str,
        own: Vocabulary | None,
        hidden: bool,
    ) -> None:
        self.address, self.state, self.count, self.salt = address, state, count, leaves.salt
        self.graph: Graph = state.graph
        self.held: tuple[Symbol, Symbol] | None = None
        self.measures: tuple[Symbol, Sequence[Symbol]] | None = None
        self.readings: list[dict[str, Any]] = []
        self._leaves, self._axis, self._own, self._hidden = leaves, axis, own, hidden
        #: For a field above, the place of each item's ancestor among that field's items.
        self._above: Symbol | None = None

    @property
    def valued(self) -> Symbol:
        """Whether each item has a value."""
        valued: Symbol = self.state.eq(Tokens.valued.value)
        return valued

    def reference(self, address: str) -> "Source":
        """One of the request's `references()`, with a row for each of this field's items."""
        return self._leaves.referred(self, address)

    def numbers(
        self,
        member: Keys = (),
        *,
        width: int | None = None,
        low: float = -_LARGEST,
        high: float = _LARGEST,
        durations: bool | None = False,
        reason: str | None = None,
    ) -> Symbol:
        """Doubles: `(items,)`, or `(items, width)` from lists. Durations are seconds, and None takes either."""
        options = {"width": width, "low": low, "high": high, "durations": durations}
        return self._read("numbers", member, reason, options, np.float64, shape=() if width is None else (width,))

    def booleans(self, member: Keys = (), *, reason: str | None = None) -> Symbol:
        """Booleans, from true, false, 1 or 0."""
        return self._read("booleans", member, reason, {}, np.bool_)

    def labels(self, known: Choices, member: Keys = (), *, reason: str | None = None) -> Symbol:
        """Slots. A label that a vocabulary lacks has a negative one, and a label that a tuple lacks is refused."""
        options = {"vocabulary": self._leaves.vocabulary(known), "closed": isinstance(known, tuple)}
        slots = self._read("labels", member, reason, options, np.int64, fill=-1)
        if known is self._own and not self._hidden:
            valued = self.valued
            self.held = slots.only(valued), self.graph.arange(self.count).only(valued)
        return slots

    def label_sets(self, known: Vocabulary, member: Keys = (), *, reason: str | None = None) -> tuple[Symbol, Symbol]:
        """From lists of labels: the slots of each one's distinct labels, flat, and the item of each."""
        found = self._ragged("label_sets", member, reason, {"vocabulary": self._leaves.vocabulary(known)})
        if known is self._own and not self._hidden:
            self.held = found
        return found

    def times(
        self,
        member: Keys = (),
        *,
        timezone: str | None = None,
        clock: bool = False,
        zoned: bool | None = None,
        like: "Source | None" = None,
        reason: str | None = None,
    ) -> Symbol:
        """Microseconds from 1970: in UTC, or with `clock` on the wall clock of `timezone`.

        `zoned` says whether values must have a zone. With `like`, they must have one where the times that were last
        read from that source do.
        """
        other = None if like is None or not like.readings else like.readings[-1]["name"]
        options = {"timezone": timezone, "clock": clock, "zoned": zoned, "like": other}
        return self._read("times", member, reason, options, np.int64)

    def bytes(self, member: Keys = (), *, reason: str | None = None) -> tuple[Symbol, Symbol]:
        """The bytes of all values, flat, and the item of each. Text is UTF-8, and an integer is its digits."""
        return self._ragged("bytes", member, reason, {})

    def _declared(self, kind: str, member: Keys, reason: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        keys = [member] if isinstance(member, str) else list(member)
        wanted = {"kind": kind, "member": keys, "reason": reason, **options}
        for at, reading in enumerate(self.readings):
            if wanted.items() <= reading.items():
                self.readings.append(self.readings.pop(at))  # `like` means the last.
                return reading
        self.readings.append({"name": f"{self.address}:{kind}{len(self.readings) or ''}", **wanted})
        return self.readings[-1]

    def _read(
        self,
        kind: str,
        member: Keys,
        reason: str | None,
        options: Mapping[str, Any],
        dtype: DTypeLike,
        shape: tuple[int, ...] = (),
        fill: int = 0,
    ) -> Symbol:
        if self._hidden:
            return self.graph.full([self.count, *shape], fill, dtype)
        name = self._declared(kind, member, reason, options)["name"]
        values = self.graph.input(name, dtype, self._axis, *shape)
        return values if self._above is None else values[self._above]

    def _ragged(self, kind: str, member: Keys, reason: str | None, options: Mapping[str, Any]) -> tuple[Symbol, Symbol]:
        if self._above is not None:
            raise TypeError(f"{kind} cannot be read from a field above. Read one value for each item")
        if self._hidden:
            return self.graph.full([0], 0, np.int64), self.graph.full([0], 0, np.int64)
        reading = self._declared(kind, member, reason, options)
        name, reading["items"] = reading["name"], f"{reading['name']}:item"
        return self.graph.input(name, np.int64, f"{name}:n"), self.graph.input(reading["items"], np.int64, f"{name}:n")


@dataclass(frozen=True)
class Slots:
    """Labels to write, by their slots. The slot -1 is written as null."""

    slots: Symbol
    known: Choices


@dataclass(frozen=True)
class Entries:
    """A list to write. Its member's symbols are `(items, k)`, and `kept` says which entries count, if not all."""

    member: "Member"
    kept: Symbol | None = None


#: A value or a list of fixed size, labels, a list, a struct, or None for a value that is always null.
Member: TypeAlias = "Symbol | Slots | Entries | Mapping[str, Member] | None"
#: From a Pointer, and a function from `(pairs,)` labels to their features, to `(items, most)` held, labels and scores.
Point: TypeAlias = Callable[[Pointer, Callable[[Symbol], Symbol] | None], tuple[Symbol, Symbol, Symbol]]


@dataclass(frozen=True)
class Decoded:
    """A target's positions in a graph: one for each item of its branch.

    Attributes:
        pooled: `(items, d_model)`, as `Decoder.decode` is given.
        counted: `(items,)`, or 0. Add it to the decoder's `score_member`.
        point: For a field that names a vocabulary, `point(pointer, features)` runs a Pointer, and gives `held`,
            `held_labels` and `held_scores` with a padded row for each item. `features` is None, or a function from
            `(pairs,)` slots to their features.
        blend: None unless the target has members beside the network. Call `blended`, which allows for that.
    """

    pooled: Symbol
    counted: Symbol | float
    point: Point
    blend: Callable[[Symbol], Symbol] | None = None

    def blended(self, scores: Symbol) -> Symbol:
        """As `Prediction.blended`, for `(items,)` or `(items, 1)` scores, or for `(items, classes)` logits."""
        return scores if self.blend is None else self.blend(scores)


class ExportBase:
    """One field's part of an exported model.

    It has the trained `embedder` and `decoder`, and `request`, `module` and `address`.
    To refuse an option that cannot be exported, raise a SchemaError in `__init__` that names it, as in `unit=`.
    """

    def __init__(self, module: ModelView, address: Address) -> None:
        self.module, self.address = module, address
        self.request: Any = module.schema.requests[address]
        self.embedder: Any = module.embedder(address)

    @property
    def decoder(self) -> Any:
        return self.module.decoder(self.address)

    def encode(self, source: Source) -> Symbol:
        """The content that the TensorField gives, with a row for each item. The default `embed` and trees read it."""
        raise NotImplementedError("Define Export.encode or Export.embed")

    def embed(self, source: Source) -> Symbol:
        """`(items, d_model)`: what encoding and the embedder give. Rows without a value are dropped afterwards.

        By default, it applies a `LinearEmbedder` or a `TableEmbedder` to what `encode` gives.
        """
        if embeds_as(self.embedder, LinearEmbedder):
            return through(self.embedder.linear, self.encode(source))
        if embeds_as(self.embedder, TableEmbedder):
            return through(self.embedder.table, self.encode(source))
        raise NotImplementedError("its Embedder is no plain LinearEmbedder or TableEmbedder. Define Export.embed")

    def write(self, decoded: Decoded) -> "Mapping[str, Member]":
        """What decoding and `write` give, by the names of `output`'s members. A target with members needs it."""
        raise NotImplementedError


def through(layer: nn.Module, values: Symbol) -> Symbol:
    """What `layer` gives for `(n, width)` values when it is not training.

    It may be a Linear, LayerNorm, Embedding, ReLU, SiLU, Tanh, Sigmoid, Dropout, Identity, or a Sequential of those.
    An Embedding or an `rf.Table` takes `(n,)` slots, and the latter gives zeros for a negative one.
    """
    graph, kind = values.graph, type(layer)
    if isinstance(layer, Table):
        return graph.constant(nn.functional.pad(layer.rows(), (0, 0, 0, 1)))[values.clamp(-1)]
    if isinstance(layer, nn.Embedding):
        return graph.constant(layer.weight)[values]
    values = values.cast(np.float32)
    if isinstance(layer, nn.Linear):
        bias = [] if layer.bias is None else [layer.bias]
        return graph.op("Gemm", values, layer.weight, *bias, transB=1)
    if isinstance(layer, nn.LayerNorm) and layer.weight is not None and layer.bias is not None:
        return graph.op("LayerNormalization", values, layer.weight, layer.bias, epsilon=layer.eps)
    if isinstance(layer, nn.Sequential):
        for part in layer:
            values = through(part, values)
        return values
    if isinstance(layer, GatedBlock):
        normed = through(layer.norm, values)
        hidden = through(nn.SiLU(), through(layer.gate, normed)) * through(layer.value, normed)
        strength = float(layer.strength) if layer.damped else 1.0
        change = graph.op("Gemm", hidden, layer.out.weight * strength, layer.out.bias * strength, transB=1)
        return graph.op("Add", values, change)
    if kind in _ACTIVATIONS:
        return graph.op(_ACTIVATIONS[kind], values)
    if kind is nn.SiLU:
        return graph.op("Mul", values, values.sigmoid())
    if kind in (nn.Dropout, nn.Identity):
        return values
    raise TypeError(f"rf.through does not know a {kind.__name__}. Write its arithmetic on the symbol itself")
