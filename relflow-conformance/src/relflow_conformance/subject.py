"""The datatype under test, with the cases and the models that its rules share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from random import Random
from typing import Any, TypeVar

import pyarrow as pa
import torch
from hypothesis.strategies import SearchStrategy

from relflow.datatype.embedder import EmbedderBase
from relflow.plugins.extension import Extension
from relflow.plugins.registry import datatype, registry
from relflow.schema.mask import Mask
from relflow.schema.nodes import Branch
from relflow.schema.tree import Schema
from relflow_conformance import probe
from relflow_conformance.cases import SHAPES, Case, Item, Pool, Row, Shape, arrow, drawn, generate
from relflow_conformance.differences import Columns, columns_of
from relflow_runtime.model import Model

Companions = Mapping[str, tuple[str, Mapping[str, Any], SearchStrategy[Any]]]
WIDTH = 16
_Result = TypeVar("_Result")


def cached(function: Callable[["Subject", Case], _Result]) -> Callable[["Subject", Case], _Result]:
    """Rules that need the same result for the same case share it."""

    @wraps(function)
    def once(subject: "Subject", case: Case) -> _Result:
        if (key := (function, repr(case))) not in subject.results:
            subject.results[key] = function(subject, case)
        result: _Result = subject.results[key]
        return result

    return once


@dataclass(eq=False)
class Subject:
    name: str
    strategy: SearchStrategy[Any]
    options: Mapping[str, Any]
    arrow_type: pa.DataType | None
    companions: Companions
    claims: frozenset[str]
    seed: int
    ranks_timeout: float
    prediction_error: Callable[..., float] | None
    #: The rules that have reported a crash, each with the component that raised it, if that is known.
    reported: dict[str, str | None] = field(default_factory=dict)
    results: dict[tuple[object, str], Any] = field(default_factory=dict)
    _models: dict[tuple[Shape, bool], Model] = field(default_factory=dict)
    _references: dict[Shape, Columns] = field(default_factory=dict)

    @property
    def extension(self) -> Extension:
        extension: Extension = registry.get(self.name)
        return extension

    @property
    def can_be_target(self) -> bool:
        return {"Decoder", "loss"} <= self.extension.components.keys()

    @property
    def has_bind(self) -> bool:
        """A vocabulary admits labels in `bind`, so an embedder without one of its own has none."""
        return self.extension.components.get("Embedder", EmbedderBase).bind is not EmbedderBase.bind

    @property
    def masks(self) -> list[Mask]:
        """The data's flags hide the leaf and skip it."""
        return [Mask(query="hide", reconstruct=self.can_be_target), Mask(query="skip", skip=True)]

    @property
    def input_masks(self) -> list[Mask]:
        """As `masks`, but nothing is reconstructed."""
        return [Mask(query="hide"), Mask(query="skip", skip=True)]

    @cached_property
    def pool(self) -> Pool:
        return Pool.draw(self.strategy, self.seed, self.arrow_type)

    @property
    def known(self) -> Sequence[Any]:
        """The two thirds of the values that the models under test have met."""
        return self.pool.values[: max(2, 2 * len(self.pool.values) // 3)]

    @cached_property
    def companion_pools(self) -> dict[str, Pool]:
        return {name: Pool.draw(values, self.seed + 1) for name, (_, _, values) in self.companions.items()}

    def generated(self, shape: Shape, rows: int, values: Sequence[Any] = ()) -> Case:
        return generate(
            shape, rows, values or self.pool.values, self.companion_pools, Random(f"{self.seed} {shape} {rows}")
        )

    def listed(self, items: Sequence[Item], shape: Shape = ()) -> Case:
        """One row for each item, with the same companions in all."""
        trees: list[Any] = list(items)
        for _ in Case(shape, ()).lengths:
            trees = [[tree] for tree in trees]
        beside = {name: pool.values[0] for name, pool in self.companion_pools.items()}
        return Case(shape, tuple(Row(tree, beside) for tree in trees))

    def varied(self, shape: Shape) -> Case:
        """A case with nulls, masks, skips, and lists of every length."""
        return self.generated(shape, 24)

    @cached_property
    def cases(self) -> list[Case]:
        """A large case in each usual shape, small ones that Hypothesis draws, and the extremes of what is visible."""
        cases = [*map(self.varied, SHAPES), *drawn(self.seed, self.pool.values, self.companion_pools)]
        cases += [self.generated(shape, 3).changed(lambda item: replace(item, value=None)) for shape in SHAPES[::2]]
        cases.append(self.varied(SHAPES[1]).changed(lambda item: replace(item, hide=True)))
        cases.append(Case(SHAPES[1], tuple(replace(row, tree=[]) for row in self.generated(SHAPES[1], 2).rows)))
        cases.append(self.listed([Item(value, hide) for value in self.pool.values for hide in (False, True)]))
        return cases

    @cached
    def table(self, case: Case) -> pa.Table:
        return arrow(case, self.column, self.companion_pools)

    def column(self, values: list[Any]) -> pa.Array:
        return pa.array(values, self.pool.type)

    def schema(self, shape: Shape, twin: bool = False, **leaf: Any) -> Schema:
        """The leaf inside branches of that shape. By default the data's flags hide it and skip it."""
        request = datatype(self.name)(**{**self.options, "mask": self.masks, **leaf})
        fields: dict[str, Any] = {"value": request, "cue": probe.Request()}
        if twin:
            fields["twin"] = datatype(self.name)(**{**self.options, **leaf, "query": "value"})
        for length in reversed(shape):
            fields = {"items": Branch(length=length, fields=fields)}
        beside = {
            name: datatype(kind)(**{"mask": Mask(query="veil"), **options})
            for name, (kind, options, _) in self.companions.items()
        }
        fields = {**beside, **fields, "answer": probe.Request(mask=(Mask(reconstruct=True),))}
        return Schema(d_model=WIDTH, n_heads=2, batch_size=128, seed=self.seed, embed=True, fields=fields)

    def untrained(self, shape: Shape) -> Model:
        return Model(self.schema(shape))

    def model_for(self, case: Case, **leaf: Any) -> Model:
        """A new model that has met `case`, with noise in every weight that trains, since some start at zero."""
        model = Model(self.schema(case.shape, **leaf))
        model.encode(self.table(case), "train")
        return self.with_noise(model)

    def with_noise(self, model: Model) -> Model:
        """The model, with noise added to every weight that trains."""
        generator = torch.Generator().manual_seed(self.seed)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
        return model.eval()

    def training_case(self, shape: Shape) -> Case:
        """Records with every `known` value."""
        case = self.generated(shape, 48, self.known)
        return replace(case, rows=(*case.rows, *self.listed([Item(value) for value in self.known], shape).rows))

    def new_model(self, shape: Shape, sharing: bool = False, **leaf: Any) -> Model:
        """A new model that has met the `known` values, and not the others.

        With `sharing`, a second field reads the same values, and the two name one vocabulary.
        """
        shared = {"twin": True, "mask": self.masks, "vocabulary_name": "shared"} if sharing else {}
        return self.model_for(self.training_case(shape), **shared | leaf)

    def model(self, shape: Shape, sharing: bool = False) -> Model:
        """One `new_model` that all rules share. They must not train it."""
        if (shape, sharing) not in self._models:
            self._models[shape, sharing] = self.new_model(shape, sharing)
        return self._models[shape, sharing]

    @cached
    def predict(self, case: Case) -> pa.Table:
        return self.model(case.shape).predict(self.table(case))

    @cached
    def scores(self, case: Case) -> dict[str, float]:
        return self.model(case.shape).evaluate(self.table(case))[case.address]

    def reference(self, shape: Shape) -> Columns:
        """Typical output, whose size says how large a rounding error can be."""
        if shape not in self._references:
            self._references[shape] = columns_of(self.predict(self.varied(shape)))
        return self._references[shape]

    @contextmanager
    def padded(self) -> Iterator[None]:
        """Inside, the datatype gets schema geometry, whatever it declares."""
        extension = self.extension
        packed, extension.packed = extension.packed, False
        try:
            yield
        finally:
            extension.packed = packed

    def release(self) -> None:
        self._models.clear()
        self.results.clear()
        self.reported.clear()
