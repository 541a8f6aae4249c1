"""Rules on schemas."""

from typing import Any

from relflow.errors import PluginError
from relflow.schema.mask import Mask
from relflow.schema.tree import Schema
from relflow.testing.cases import SHAPES, Case, Item
from relflow.testing.comparing import require
from relflow.testing.rules import rule
from relflow.testing.subject import Subject


def _each_shape(subject: Subject) -> list[Case]:
    return [subject.listed([Item(subject.pool.values[0])], shape) for shape in SHAPES]


@rule(cases=_each_shape, shrinks=0)
def schema_survives_a_round_trip(subject: Subject, case: Case) -> None:
    """A schema that is written as JSON and read again has the same options."""
    variants: list[dict[str, Any]] = [{}, {"mask": 0.25, "query": ("a", "b")}, {"mask": Mask(rate=0.5, skip=True)}]
    if subject.reconstructs:
        variants.append({"mask": True, "embed": True, "weight": 2.0, "pooling": "mean"})
    for variant in variants:
        schema = subject.schema(case.shape, **variant)
        restored = Schema.from_json(schema.to_json())
        before, after = schema.requests[case.address], restored.requests[case.address]
        for name in type(before).model_fields:
            was, now = getattr(before, name), getattr(after, name)
            require(was == now, f"The option {name} was {was!r}, and came back as {now!r}.")
        require(restored.to_json() == schema.to_json(), "The restored schema is written differently.")


@rule(applies=lambda subject: not subject.reconstructs, cases=_each_shape, shrinks=0)
def input_only_datatype_is_refused_as_a_target(subject: Subject, case: Case) -> None:
    """Without a Decoder and a loss, a reconstructing mask is refused with the datatype's name."""
    try:
        subject.schema(case.shape, mask=True)
    except PluginError as error:
        require(subject.name in str(error), f"The refusal does not name the datatype: {error}")
    else:
        raise AssertionError("The schema was accepted with mask=True.")
