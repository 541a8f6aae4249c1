"""GeoPoint: a place on Earth, as a struct of `latitude` and `longitude` in degrees."""

from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic
import torch
from numpy.typing import NDArray

import relflow as rf

extension = rf.Extension(name="geo_point", types=(dict,), packed=True, features="numbers")

EARTH_RADIUS_KM = 6371.0
LATITUDES = "but a latitude is from -90 to 90. Check that the members are not swapped."
LONGITUDES = "but a longitude is from -360 to 360. Give it in degrees."


@extension.register
class Request(rf.RequestBase):
    """A point. Each of its `octaves` halves the distance that an input resolves: 12 reach a few kilometres."""

    type: Literal["geo_point"] = "geo_point"
    octaves: Annotated[int, pydantic.Field(ge=1, le=16)] = 12


def member(field: rf.RaggedField, name: str) -> NDArray[np.float64]:
    """One member of every value. A null member comes out as NaN."""
    values = field.scalars()
    if not len(values):
        return np.zeros(0)
    if not pa.types.is_struct(values.type) or name not in values.type.names:
        field.refuse(0, f"which is not a struct with the member {name!r}. Add or rename the member.")
    numbers = values.field(name)
    if not any(test(numbers.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_null)):
        field.refuse(0, f"whose {name} has the type {numbers.type}. Cast it to a float.")
    return np.asarray(numbers.cast(pa.float64(), safe=False))


@extension.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> Any:
        latitude, longitude = member(field, "latitude"), member(field, "longitude")
        field.require(abs(latitude) <= 90, LATITUDES)
        field.require(abs(longitude) <= 360, LONGITUDES)
        north, east = np.radians(latitude), np.radians(longitude)
        directions = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        return np.stack(directions, axis=1).astype(np.float32)  # (values, 3)


@extension.register
class Embedder(rf.ValueEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        request: Any = self.request
        self.octaves = request.octaves
        self.coarse = torch.nn.Linear(3, schema.d_model)
        self.fine = torch.nn.Linear(6 * self.octaves, schema.d_model, bias=False)
        torch.nn.init.zeros_(self.fine.weight)  # Detail comes in only where it helps.

    def vectors(self, content: torch.Tensor) -> torch.Tensor:
        frequencies = 2 ** torch.arange(1, self.octaves + 1, device=content.device)
        angles = (content[:, :, None] * frequencies).flatten(1)  # (values, 3 * octaves)
        waves, dtype = torch.cat([angles.sin(), angles.cos()], dim=1), self.fine.weight.dtype
        return torch.add(self.coarse(content.to(dtype)), self.fine(waves.to(dtype)))


@extension.register
class Decoder(rf.LinearDecoder):
    width = 3


@extension.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> torch.Tensor:
    guesses, truths = prediction.payload["value"][batch.answered], batch.targets["content"][batch.answered]
    angles = torch.atan2(guesses.cross(truths, dim=1).norm(dim=1), (guesses * truths).sum(1))
    distance = EARTH_RADIUS_KM * angles.detach().mean()
    module.track((prediction.address, strata, "distance_km", "content"), value=distance, count=len(truths))
    return torch.square(guesses - truths).sum(1).mean()


@extension.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"latitude": pa.float64(), "longitude": pa.float64()})


@extension.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    x, y, z = prediction.payload["value"].cpu().double().flatten(0, -2).numpy().T
    angles = [np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]
    return pa.StructArray.from_arrays(list(np.degrees(angles)), fields=list(datatype))


@extension.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    if not pa.types.is_struct(values.type) or set(values.type.names) != {"latitude", "longitude"}:
        return None
    if not all(pa.types.is_floating(each.type) or pa.types.is_integer(each.type) for each in values.type):
        return None
    latitude, longitude = (np.asarray(values.field(key), np.float64) for key in ("latitude", "longitude"))
    on_earth = (abs(latitude) <= 90).all() and (abs(longitude) <= 360).all()
    return rf.Suggestion(0.9, "a latitude and a longitude in degrees") if on_earth else None


@extension.register
def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    north, east = (np.asarray(truth.field(key), np.float64) for key in ("latitude", "longitude"))
    turn = (np.asarray(output.field("longitude")) - east + 180) % 360 - 180  # The short way round.
    predicted = np.concatenate([output.field("latitude"), east + turn])
    return {"residuals": pa.table({"predicted": predicted, "actual": np.concatenate([north, east])})}


@extension.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        north = source.numbers("latitude", low=-90, high=90, reason=LATITUDES) * (np.pi / 180)
        east = source.numbers("longitude", low=-360, high=360, reason=LONGITUDES) * (np.pi / 180)
        return source.graph.stack([north.cos() * east.cos(), north.cos() * east.sin(), north.sin()]).cast(np.float32)

    def embed(self, source: rf.Source) -> rf.Symbol:
        graph, octaves, content = source.graph, self.embedder.octaves, self.encode(source)
        angles = (content.unsqueeze() * 2 ** np.arange(1, octaves + 1)).reshape(source.count, 3 * octaves)
        waves = graph.cat([angles.sin(), angles.cos()])
        vectors: rf.Symbol = rf.through(self.embedder.coarse, content) + rf.through(self.embedder.fine, waves)
        return vectors

    def write(self, decoded: rf.Decoded) -> dict[str, Any]:
        x, y, z = map(rf.through(self.decoder.head, decoded.pooled).cast(np.float64).column, range(3))
        return {"latitude": z.atan2((x * x + y * y).sqrt()) * (180 / np.pi), "longitude": y.atan2(x) * (180 / np.pi)}
