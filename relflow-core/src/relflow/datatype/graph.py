"""Arithmetic on arrays that do not exist yet. It is recorded, and becomes an ONNX graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

#: A number, an array or a tensor counts as a constant of the other operand's type.
Operand: TypeAlias = "Symbol | float | Sequence[float] | NDArray[Any] | Tensor"

#: ONNX's numbers for the types of elements.
ELEMENTS = {np.dtype(name): code for name, code in {"f4": 1, "i4": 6, "i8": 7, "?": 9, "f8": 11, "u8": 13}.items()}
#: Below this size asinh(x) is x to ten digits, and the logarithm has fewer.
_TINY = 1e-5


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Graph:
    """The operations so far. Every `Symbol` has its own as `graph`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, NDArray[Any]] = {}
        #: Each with its shape, in which a name stands for a size that varies.
        self.inputs: dict[str, tuple[Symbol, tuple[int | str, ...]]] = {}
        self.outputs: dict[str, tuple[Symbol, tuple[int | str, ...]]] = {}
        self._known: dict[tuple[Any, ...], Symbol] = {}
        self._results: dict[tuple[Any, ...], list[Symbol]] = {}

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> "Symbol":
        """A tensor, an array or a number, stored in the file."""
        if isinstance(values, Tensor):
            values = values.detach().cpu().to(torch.float32 if values.dtype == torch.bfloat16 else values.dtype).numpy()
        array = np.array(values, dtype)
        key = _hashable(array)  # A shared table is stored once.
        if key not in self._known:
            self._known[key] = Symbol(self, f"c{len(self.constants)}", array.dtype)
            self.constants[self._known[key].name] = array
        return self._known[key]

    def op(self, operator: str, *inputs: Any, dtype: DTypeLike | None = None, **attributes: Any) -> "Symbol":
        """Any operator of ONNX's opset 18. The result has `dtype`, or else the first input's type."""
        return self.ops(operator, *inputs, dtypes=[dtype], **attributes)[0]

    def ops(self, operator: str, *inputs: Any, dtypes: Sequence[DTypeLike | None], **attributes: Any) -> list["Symbol"]:
        """As `op`, for an operator with several results."""
        given = [each if isinstance(each, Symbol) else self.constant(each) for each in inputs]
        kinds = [given[0].dtype if each is None else np.dtype(each) for each in dtypes]
        key = operator, tuple(each.name for each in given), tuple(kinds), _hashable([*attributes.items()])
        if key not in self._results:  # The same operation is recorded once.
            results = [Symbol(self, f"v{len(self.nodes)}_{number}", kind) for number, kind in enumerate(kinds)]
            self.nodes.append(Node(operator, key[1], tuple(each.name for each in results), attributes))
            self._results[key] = results
        return list(self._results[key])

    def maker(self, symbol: "Symbol") -> Node | None:
        """The operation whose result it is."""
        return next((node for node in reversed(self.nodes) if symbol.name in node.outputs), None)

    def cat(self, parts: Sequence["Symbol"], axis: int = -1) -> "Symbol":
        """Join along an existing axis."""
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def stack(self, parts: Sequence["Symbol"]) -> "Symbol":
        """Along a new last axis."""
        return self.cat([part.unsqueeze(-1) for part in parts])

    def shape(self, *sizes: "int | Symbol") -> "Symbol":
        """A list of sizes, as ONNX's operators take a shape."""
        if not any(isinstance(size, Symbol) for size in sizes):
            return self.constant(sizes, np.int64)
        return self.cat([size if isinstance(size, Symbol) else self.constant([size], np.int64) for size in sizes])

    def full(self, sizes: "Sequence[int | Symbol]", value: float, dtype: DTypeLike) -> "Symbol":
        """An array of this shape, filled with `value`."""
        return self.op("ConstantOfShape", self.shape(*sizes), dtype=dtype, value=np.array([value], dtype))

    def arange(self, size: "Symbol") -> "Symbol":
        """The integers from 0 to just below `size`."""
        return self.op("Range", np.int64(0), size.reshape(), np.int64(1))

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> "Symbol":
        self.inputs[name] = Symbol(self, name, np.dtype(dtype)), shape
        return self.inputs[name][0]

    def ranking_length(self, address: str) -> "Symbol":
        """How many labels a tool asks this target to rank, with no filter. It is `[0]` in an ordinary prediction."""
        # An input that also has a value in the file may be left out.
        name = f"{address}:ranking_length"
        self.constants[name] = np.zeros(1, np.int64)
        return self.input(name, np.int64, 1)

    def output(self, name: str, value: "Symbol", *shape: int | str) -> str:
        self.nodes.append(Node("Identity", (value.name,), (name,), {}))
        self.outputs[name] = value, shape
        return name


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else repr(value)


def _binary(operator: str, dtype: DTypeLike | None = None, swapped: bool = False) -> Any:
    def method(self: "Symbol", other: Operand) -> "Symbol":
        operands = self, self.alike(other)
        return self.graph.op(operator, *(operands[::-1] if swapped else operands), dtype=dtype)

    return method


def _unary(operator: str) -> Any:
    return lambda self: self.graph.op(operator, self)


@dataclass(frozen=True, eq=False)
class Symbol:
    """An array in a graph. It broadcasts as NumPy's do, but two symbols need the same `dtype`.

    A size is a symbol of one integer. `/` between integers rounds towards zero, and `%` has the divisor's sign.

    It has `+ - * / % @ < <= > >=` and `eq`; `& | ~` for Booleans; `^` and `>>` for uint64; and, for each element,
    `abs`, `sign`, `floor`, `sqrt`, `exp`, `log`, `sin`, `cos`, `tanh` and `sigmoid`. Its `graph` makes new symbols.
    """

    graph: Graph
    name: str
    dtype: np.dtype[Any]

    __array_ufunc__ = None  # An array on the left then leaves the operation to the symbol.

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __mod__, __matmul__ = _binary("Mod"), _binary("MatMul")
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    __and__, __or__, eq = _binary("And"), _binary("Or"), _binary("Equal", bool)
    __xor__ = _binary("BitwiseXor")
    __neg__, __invert__ = _unary("Neg"), _unary("Not")
    abs, sign, floor, sqrt, exp, log = map(_unary, ("Abs", "Sign", "Floor", "Sqrt", "Exp", "Log"))
    sin, cos, tanh, sigmoid = map(_unary, ("Sin", "Cos", "Tanh", "Sigmoid"))

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value to branch on. Choose between two results with condition.where(a, b)")

    def __rshift__(self, bits: Operand) -> "Symbol":
        """Of uint64."""
        return self.graph.op("BitShift", self, self.alike(bits), direction="RIGHT")

    def __getitem__(self, index: Operand) -> "Symbol":
        """Rows. A negative index counts from the end."""
        return self.graph.op("Gather", self, index)

    def alike(self, other: Operand) -> "Symbol":
        """`other` as a symbol of this one's type."""
        if not isinstance(other, Symbol):
            return self.graph.constant(other, self.dtype)
        if other.dtype != self.dtype:
            raise TypeError(f"the operands are {self.dtype} and {other.dtype}. Give them one type with .cast()")
        return other

    def cast(self, dtype: DTypeLike) -> "Symbol":
        """The same values in another NumPy type."""
        same = np.dtype(dtype) == self.dtype
        return self if same else self.graph.op("Cast", self, dtype=dtype, to=ELEMENTS[np.dtype(dtype)])

    def size(self, axis: int = 0) -> "Symbol":
        """The length of an axis, as a symbol of one integer."""
        return self.graph.op("Shape", self, dtype=np.int64, start=axis, end=axis + 1)

    def column(self, index: "int | Sequence[int]") -> "Symbol":
        """Along the last axis, which a single index takes away."""
        return self.graph.op("Gather", self, np.array(index, np.int64), axis=-1)

    def unsqueeze(self, axis: int = -1) -> "Symbol":
        """Insert an axis of length one."""
        return self.graph.op("Unsqueeze", self, self.graph.shape(axis))

    def reshape(self, *sizes: "int | Symbol") -> "Symbol":
        """Use -1 only beside sizes that cannot be zero."""
        return self.graph.op("Reshape", self, self.graph.shape(*sizes), allowzero=1)

    def sum(self, axis: int = -1, keepdims: bool = False) -> "Symbol":
        """The sum along one axis."""
        return self.graph.op("ReduceSum", self, self.graph.shape(axis), keepdims=int(keepdims))

    def cumsum(self, axis: int = -1) -> "Symbol":
        """The running sum along one axis."""
        return self.graph.op("CumSum", self, np.int64(axis))

    def softmax(self, axis: int = -1) -> "Symbol":
        """Turn scores along one axis into probabilities."""
        return self.graph.op("Softmax", self, axis=axis)

    def clamp(self, low: "Operand | None" = None, high: "Operand | None" = None) -> "Symbol":
        """Limit each value to the bounds that are given."""
        if isinstance(low, int | float) and isinstance(high, int | float):
            return self.graph.op("Clip", self, self.alike(low), self.alike(high))
        raised = self if low is None else self.graph.op("Max", self, self.alike(low))
        return raised if high is None else self.graph.op("Min", raised, self.alike(high))

    def where(self, chosen: Operand, otherwise: Operand) -> "Symbol":
        """Of a condition: `chosen` where it holds. One of the two must be a symbol."""
        typed = next(each for each in (chosen, otherwise) if isinstance(each, Symbol))
        return self.graph.op("Where", self, typed.alike(chosen), typed.alike(otherwise), dtype=typed.dtype)

    def only(self, kept: "Symbol") -> "Symbol":
        """The rows for which `kept` is true."""
        return self.graph.op("Compress", self, kept, axis=0)

    def topk(self, k: "int | Symbol") -> tuple["Symbol", "Symbol"]:
        """The greatest values along the last axis, and their places. Of equal ones, the earlier comes first."""
        values, places = self.graph.ops("TopK", self, self.graph.shape(k), dtypes=[None, np.int64])
        return values, places

    def greatest(self) -> "Symbol":
        """Of `(n,)` counts, as a size. It is 0 if there are none."""
        return self.graph.op("ReduceMax", self.graph.cat([self, self.alike([0])]))

    def asinh(self) -> "Symbol":
        """Of floats up to 1e19, to within about 1e-7. Of doubles up to 1e150, to ten digits."""
        size = self.abs()  # onnxruntime's own is slow, and like its sinh takes no doubles.
        result: Symbol = (size + (size * size + 1).sqrt()).log() * self.sign()
        return result if self.dtype == np.float32 else (size < _TINY).where(self, result)

    def sinh(self) -> "Symbol":
        """The hyperbolic sine."""
        result: Symbol = (self.abs() < _TINY).where(self, (self.exp() - (-self).exp()) / 2)
        return result

    def atan2(self, x: "Symbol") -> "Symbol":
        """The angle of the point (x, self), to about seven digits: onnxruntime has no Atan for doubles."""
        slope = self.eq(0).where(0, self.abs() / x.abs())
        angle = self.graph.op("Atan", slope.cast(np.float32)).cast(self.dtype)
        angle = (x < 0).where(np.pi - angle, angle)
        result: Symbol = (self < 0).where(-angle, angle)
        return result

    def added(self, owners: "Symbol", count: "Symbol", width: int | None = None) -> "Symbol":
        """For each of `count` owners, the sum of its `(n,)` values, or of its `(n, width)` rows."""
        # ScatterND would be faster, but on several threads onnxruntime's loses some of the terms.
        graph = self.graph
        if width is not None:
            owners = graph.op("Expand", owners.unsqueeze(), graph.shape(1, width))
        zeros = graph.full([count] if width is None else [count, width], 0, self.dtype)
        return graph.op("ScatterElements", zeros, owners, self, reduction="add")
