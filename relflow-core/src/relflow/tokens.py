"""The states that a position can be in, and the stages of a model's use."""

from enum import IntEnum, StrEnum
from typing import NoReturn

from relflow.errors import SchemaError


class Tokens(IntEnum):
    """What a position holds: `valued`, `null`, `masked`, or `padded` where there is no item.

    Core never assigns `other`: it is left to plugins.
    """

    valued = 0
    null = 1
    padded = 2
    masked = 3
    other = 4


#: As plain integers, which NumPy takes several times as fast as an enum's members.
VALUED, NULL, MASKED, STATES = Tokens.valued.value, Tokens.null.value, Tokens.masked.value, len(Tokens)


class Strata(StrEnum):
    """The stage that a batch is encoded for. Only `train` changes learned state."""

    train = "train"
    validate = "validate"
    test = "test"
    predict = "predict"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise SchemaError(f"{value!r} is not a stage. Use one of: {', '.join(cls)}.")
