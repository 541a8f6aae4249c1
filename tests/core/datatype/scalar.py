"""A datatype that uses nothing but the three base classes, as a stranger would write it."""

from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from tensordict import TensorDict
from torch import nn
from torchmetrics import MeanAbsoluteError

import relflow as rf
from relflow.structs.packages import Parcel, Prediction, TensorInput


def define(name, *, conditioned=True, **options):
    extension = rf.Extension(name=name, types=(int | float,), **options)

    @extension.register
    class Request(rf.RequestBase):
        type: Literal[name] = name

    @extension.register
    class TensorField(rf.TensorFieldBase):
        @classmethod
        def new(cls, input, target, present, trainable, inferred, address, schema, strata, context):
            def content(field):
                return torch.from_numpy(field.place(np.asarray(field.values.to_pylist(), dtype=np.float32)))

            targets = {"state": torch.from_numpy(target.dense), "content": content(target)}
            return cls(
                state=torch.from_numpy(input.dense),
                content=content(input),
                present=present,
                trainable=trainable,
                inferred=inferred,
                targets=TensorDict(targets, batch_size=target.shape),
            )

    @extension.register
    class Embedder(rf.EmbedderBase):
        def __init__(self, schema: rf.Schema, address: rf.Address):
            super().__init__(schema=schema, address=address)
            self.route = {"origin": address, "destination": schema.requests[address].parent.address}
            self.linear = nn.Linear(1, schema.d_model)
            self.register_buffer("total", torch.zeros((), dtype=torch.float64))

        def forward(self, inputs: TensorInput):
            present = torch.ones_like(inputs.state, dtype=torch.bool)
            return Parcel(payload=self.linear(inputs.content[:, None]), present=present, **self.route)

    @extension.register
    class Decoder(rf.DecoderBase):
        def __init__(self, schema: rf.Schema, address: rf.Address):
            super().__init__(schema=schema, address=address, conditioned=conditioned)
            self.linear = nn.Linear(schema.d_model, 1)
            self.error = MeanAbsoluteError()

        def decode(self, pooled):
            return TensorDict({"guess": self.linear(pooled)[..., 0]}, batch_size=pooled.shape[:-1])

    @extension.register
    def loss(module: rf.Model, prediction: Prediction, batch: TensorField, strata: rf.Strata):
        chosen = batch.trainable & (batch.targets["state"] == rf.Tokens.valued)
        guesses, truths = prediction.payload["guess"][chosen], batch.targets["content"][chosen]
        error = module.decoder(prediction.address).error
        error.update(guesses, truths)
        module.track((prediction.address, strata, "mae", "content"), value=error)
        module.track((prediction.address, strata, "truth", "content"), value=truths.mean(), count=len(truths))
        return (guesses - truths).square().mean()

    @extension.register
    def output(module, address):
        return pa.struct([("guess", pa.float32())])

    @extension.register
    def write(module, prediction, datatype):
        guesses = prediction.payload["guess"].float().flatten().cpu().numpy()
        return pa.StructArray.from_arrays([guesses], fields=list(datatype))

    @extension.register
    def observe(field, *, address, schema, state, learn):
        return TensorDict({"total": torch.tensor(sum(field.values.to_pylist()), dtype=torch.float64)})

    @extension.register
    def learn(module, observation, *, address, strata):
        module.embedder(address).total += observation["total"]

    return extension
