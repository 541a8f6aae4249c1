"""A correct datatype in schema geometry, whose parts the tests replace with faulty ones."""

from contextlib import contextmanager
from typing import Literal

import numpy as np
import pyarrow as pa
import pydantic
import torch
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn

import relflow as rf
from relflow.plugins.registry import registry
from relflow.testing import Conformance


class Options(rf.RequestBase):
    type: Literal["specimen"] = "specimen"
    unit: float = 10.0


class Field(rf.ValueField):
    @classmethod
    def encode(cls, field, request, context):
        return np.array(field.values.cast(pa.float32())) / np.float32(request.unit)


class Line(rf.ValueEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.line = nn.Linear(1, schema.d_model)
        self.register_buffer("shift", torch.zeros(()))

    def vectors(self, content):
        return self.line(content[:, None] + self.shift)


class Head(rf.DecoderBase):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, 1)

    def decode(self, pooled):
        return TensorDict({"value": self.head(pooled)[..., 0]}, pooled.shape[:-1])


class Exported(rf.ExportBase):
    def embed(self, source):
        return rf.through(self.embedder.line, (source.numbers() / self.request.unit).unsqueeze())

    def write(self, decoded):
        return {"value": rf.through(self.decoder.head, decoded.pooled).column(0) * self.request.unit}


class BlendedHead(Head):
    task = "number"


class BlendedExport(Exported):
    def encode(self, source):
        return source.numbers() / self.request.unit

    def write(self, decoded):
        return {"value": decoded.blended(rf.through(self.decoder.head, decoded.pooled).column(0)) * self.request.unit}


def blended(prediction):
    return prediction.blended(prediction.payload["value"])


def blended_error(prediction, batch):
    return (blended(prediction) - batch.targets["content"])[batch.answered].square().mean()


#: The parts with which it joins the trees, as an input and as a target.
JOINS = {
    "features": "numbers",
    "decoder": BlendedHead,
    "error": blended_error,
    "scores": blended,
    "export": BlendedExport,
}


def squared_error(prediction, batch):
    return (prediction.payload["value"] - batch.targets["content"])[batch.answered].square().mean()


@contextmanager
def defined(
    request=Options,
    field=Field,
    embedder=Line,
    decoder=Head,
    error=squared_error,
    written=lambda values: values,
    metric=None,
    seen=None,
    packed=False,
    weighted=False,
    suggested=None,
    compared=None,
    group=None,
    export=None,
    features=None,
    scores=lambda prediction: prediction.payload["value"],
):
    """Registers the datatype "specimen". `seen(embedder, mean)` learns from each training batch."""
    extension = rf.Extension(name="specimen", types=(int | float,), packed=packed, weighted=weighted, features=features)

    def loss(module: rf.Model, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata):
        if metric:
            module.track((prediction.address, strata, "own", "content"), metric(prediction, batch))
        return error(prediction, batch)

    def output(module, address):
        return pa.struct({"value": pa.float32()})

    def write(module, prediction, datatype):
        values = scores(prediction) * module.schema.requests[prediction.address].unit
        return pa.StructArray.from_arrays([written(values).flatten().numpy()], ["value"])

    def observe(field, *, address, schema, state, learn):
        return TensorDict({"mean": torch.tensor(sum(field.values.to_pylist()) / (10 * len(field.values) + 1))})

    def learn(module, observation, *, address, strata):
        seen(module.embedder(address), observation["mean"])

    def suggest(values, *, name, target):
        return suggested(values)

    def compare(truth, output):
        return compared(truth, output)

    extension.register(pydantic.create_model("Request", __base__=request))
    # A worker pickles the field by its own name, so the class is not renamed as the others are.
    extension.components["TensorField"] = field
    extension.register(type("Embedder", (embedder,), {}))
    if decoder:
        for component in (type("Decoder", (decoder,), {}), loss, output, write):
            extension.register(component)
    if group:
        extension.register(type("Group", (group,), {}))
    if export:
        extension.register(type("Export", (export,), {}))
    if seen:
        extension.register(observe)
        extension.register(learn)
    if suggested:
        extension.register(suggest)
    if compared:
        extension.register(compare)
    try:
        yield extension
    finally:
        registry.manager.unregister(name="specimen")
        registry._scripted.discard("specimen")


def suite(**declared):
    return type("TestSpecimen", (Conformance,), {"datatype": "specimen", "values": st.integers(-20, 20), **declared})()


def rules_of(tests):
    return {name.removeprefix("test_") for name in dir(tests) if name.startswith("test_") and getattr(tests, name)}
