"""Text: a string, read by a frozen pretrained encoder."""

from typing import Annotated, Any, Literal

import pydantic
import torch
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin import text_encoder

text = rf.Extension(
    name="text",
    types=(str,),
    requires={"transformers": "relflow-types-builtin[text]"},
    packed=True,
    structural={"model": "Embedder", "revision": "Embedder", "max_tokens": "Embedder"},
)

_PROBE = "A sentence whose vector tells one encoder from another."


@text.register
class Request(rf.RequestBase):
    """A string, as an input.

    Attributes:
        model: A Hugging Face encoder's name, or the folder that it is saved in.
        revision: The branch, tag or commit of a named encoder.
        max_tokens: How much of a string is read.
    """

    type: Literal["text"] = "text"
    model: str
    revision: str | None = None
    max_tokens: Annotated[int, pydantic.Field(ge=4, le=65_536)] = 256

    @pydantic.field_validator("model", mode="before")
    @classmethod
    def check_model(cls, model: Any) -> Any:
        return str(model) if hasattr(model, "__fspath__") else model


@text.register
class TensorField(rf.LabelField):
    """Each distinct string has a batch-local id. Once bound, `members` has their vectors."""

    @classmethod
    def normalize(cls, field: rf.RaggedField, request: Request) -> rf.RaggedField:
        field.scalars()
        return field


@text.register
class Embedder(rf.EmbedderBase):
    """The encoder is no part of the model's state. Its vector for one sentence is, so that a change is noticed."""

    probe: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.register_buffer("probe", self._read([_PROBE], torch.device("cpu"))[0])
        self.project = nn.Linear(len(self.probe), schema.d_model, bias=False)
        nn.init.normal_(self.project.weight, std=0.3)

    def _read(self, texts: list[str], device: torch.device) -> Tensor:
        try:
            # Loading draws random numbers, and happens only once, so the first model would differ from the next.
            with torch.random.fork_rng(devices=[]):
                reader = text_encoder.reader(self.request.model, self.request.revision, self.request.max_tokens)
        except (OSError, ValueError) as error:
            raise rf.PluginError.at(
                self.address,
                f"the encoder {self.request.model!r} cannot be loaded ({error!s:.300}). "
                "Name a Hugging Face model or a folder that has safetensors weights and needs no custom code.",
            ) from error
        return reader.read(texts, device)

    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        vectors = self._read([_PROBE, *field.labels.dictionary.to_pylist()], field.state.device)
        with torch.autocast(vectors.device.type, enabled=False):  # bfloat16 has no number between 0.996 and 1.
            likeness = vectors[0] @ self.probe.to(vectors.dtype)
        if likeness < 0.999:
            raise rf.PluginError.at(
                self.address,
                f"{self.request.model!r} is not the encoder that this field was trained with. "
                "Restore that one, and pin it with revision=.",
            )
        # Row 0 is for the positions without a value, whose id is -1.
        vectors[0] = 0
        bound: TensorField = field.replace(content=field.content + 1, members=vectors)
        return bound

    def forward(self, inputs: rf.TensorInput) -> rf.Parcel:
        assert inputs.members is not None
        return self.parcel(self.project(inputs.members.to(self.project.weight.dtype))[inputs.content])
