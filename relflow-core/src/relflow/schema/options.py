"""The base of everything that a user declares: frozen, strict about names, and plain about mistakes."""

from typing import Annotated, Any, ClassVar, Never, Self

import pydantic
from pydantic_core import PydanticKnownError

from relflow.errors import SchemaError, closest

#: One literal key, or a tuple of keys through structs and maps.
Query = pydantic.StrictStr | tuple[pydantic.StrictStr | pydantic.StrictInt, ...]


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


Count = Annotated[int, pydantic.Field(ge=1), pydantic.BeforeValidator(_not_boolean)]


def keys_of(query: Query) -> tuple[str | int, ...]:
    return (query,) if isinstance(query, str) else query


class Options(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    #: Whether keywords also declare fields, so that an unknown one may be a field with the wrong kind of value.
    _takes_fields: ClassVar[bool] = False

    def __init__(self, /, *unnamed: Never, **options: Any) -> None:
        if unnamed:
            raise SchemaError(f"{self._title()} takes keywords only. Say which option {unnamed[0]!r:.80} is.")
        try:
            super().__init__(**options)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(self._explain(problem) for problem in error.errors())
            raise SchemaError(f"{self._title()}: {' '.join(problems)}") from None

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        # Frozen, so a copy is not needed; and pydantic's would follow parents and children in a circle.
        return self

    @classmethod
    def _title(cls) -> str:
        return cls.__name__

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = str(problem["loc"][0]).replace("vocabulary_name", "vocabulary") if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            known = {each.replace("vocabulary_name", "vocabulary") for each in cls.model_fields} - {"type"}
            hint = " A field's value is a datatype or a Branch." if cls._takes_fields else ""
            return f"{name!r} is not an option.{closest(name, known)}{hint}"
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            return f"{name}= is required."
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        return f"{name}={problem['input']!r:.80} is not valid. {problem['msg']}."
