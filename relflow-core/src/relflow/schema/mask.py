"""Which positions a model may not see, and which it must predict."""

from typing import Annotated, Any

import pydantic

from relflow.schema.options import Options, Query
from relflow.tokens import Strata


class Mask(Options):
    """Selects values to hide from the model. With neither `rate` nor `query`, it selects all of a field's values.

    Attributes:
        rate: The chance that a position is selected. With a `query`, the chance among those that it selects.
        query: The key of a Boolean in the data, which selects where it is true: beside a leaf, or in a branch's items.
        skip: Remove the selected positions, so that the model does not know that they exist.
        reconstruct: Train the model to predict the selected values.
    """

    rate: Annotated[float, pydantic.Field(ge=0.0, le=1.0, strict=True)] | None = None
    query: Query | None = None
    skip: bool = False
    reconstruct: bool = False

    @property
    def always(self) -> bool:
        return self.rate is None and self.query is None

    def applies(self, strata: Strata) -> bool:
        if self.rate is None or strata == Strata.train:
            return True
        return self.reconstruct and strata != Strata.predict

    def __repr__(self) -> str:
        given = self.model_dump(exclude_defaults=True)
        if given == {"reconstruct": True}:
            return "True"
        return f"Mask({', '.join(f'{name}={value!r}' for name, value in given.items())})"


def _expand(given: Any) -> Any:
    if given is None or given is False:
        return ()
    if isinstance(given, list | tuple):
        return tuple(mask for each in given for mask in _expand(each))
    if given is True:
        return (Mask(reconstruct=True),)
    if isinstance(given, float):
        return (Mask(rate=given),)
    if isinstance(given, Mask | dict):
        return (given,)
    raise ValueError(f"mask={given!r} is not a mask. Use True for a target, a rate such as 0.1, or rf.Mask(...).")


Masks = Annotated[tuple[Mask, ...], pydantic.BeforeValidator(_expand)]
