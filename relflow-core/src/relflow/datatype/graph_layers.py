"""Applies torch's usual layers to a symbol."""

import numpy as np
from torch import nn

from relflow.datatype.graph import Symbol
from relflow.datatype.residual_block import GatedBlock
from relflow.growth.table import Table

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "Relu", nn.Tanh: "Tanh", nn.Sigmoid: "Sigmoid"}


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
