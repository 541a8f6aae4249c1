"""The label of a Category that means yes: how it is given, found among the labels, and proposed."""

import datetime
from decimal import Decimal
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
import torch

import relflow as rf

#: YAML reads these words as Booleans, in any case, unless they are in quotes.
_UNQUOTED = {True: ["yes", "true", "on"], False: ["no", "false", "off"]}
_YES = {*_UNQUOTED[True], "y", "t", "1", "positive", "pos"}
_LABELS_SHOWN = 10


def _storable(label: Any) -> Any:
    """A label as JSON can hold it. `slot_of` converts it back."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, bytes):
        return label.decode()
    if isinstance(label, datetime.date | Decimal):
        return str(label)
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, str | int):
        raise ValueError(
            f"positive={label!r:.80} is not a label. Give the one label that means yes, as the data has it."
        )
    return label


Label = Annotated[pydantic.StrictStr | pydantic.StrictBool | pydantic.StrictInt, pydantic.BeforeValidator(_storable)]


def slot_of(positive: str | int, vocabulary: rf.Vocabulary) -> int | None:
    """The slot of the one label that `positive` names, if there is one."""
    if not len(vocabulary):
        return None
    known = vocabulary.take(torch.arange(len(vocabulary)))
    if isinstance(positive, bool) and isinstance(known[0].as_py(), str):
        same = pc.is_in(pc.utf8_lower(known), pa.array(_UNQUOTED[positive]))
    else:
        try:
            given = pa.scalar(positive if isinstance(positive, bool) else str(positive))
            same = pc.equal(known, given.cast(known.type))
        except pa.ArrowException:
            return None
    slots = pc.indices_nonzero(same)
    return int(slots[0].as_py()) if len(slots) == 1 else None


def unmet(address: str, positive: str | int, vocabulary: rf.Vocabulary) -> str:
    """What to tell the user if `slot_of` finds nothing."""
    met = ", ".join(f"{label!r:.40}" for label in vocabulary.labels[:_LABELS_SHOWN])
    more = f" and {len(vocabulary) - _LABELS_SHOWN:,} more" if len(vocabulary) > _LABELS_SHOWN else ""
    quotes = "" if isinstance(positive, str) else " In YAML, put a label that is text in quotes."
    return (
        f"{address}: positive={positive!r:.80} is not one of the labels that training has met: {met}{more}. So "
        "positive_probability is null, and there is no auc. Name one of them in the schema, or with "
        f"model.update({str(address)!r}, positive=...).{quotes}"
    )


def propose(values: pa.Array) -> tuple[dict[str, Any], str]:
    """For a target with two labels: the option that names one as yes, and the words that say why."""
    counts = values.value_counts().to_pylist()
    try:
        # The order of the rows must not decide a tie.
        rarer, other = (label for _, label in sorted((each["counts"], _storable(each["values"])) for each in counts))
    except ValueError:
        return {}, ""
    affirming = [label for label in (rarer, other) if str(label).strip().lower() in _YES]
    if len(affirming) == 1:
        return {"positive": affirming[0]}, f"; {affirming[0]!r:.40} is positive, since it reads as yes"
    why = "it is the rarer" if counts[0]["counts"] != counts[1]["counts"] else "they are as common, and it sorts first"
    return {"positive": rarer}, f"; {rarer!r:.40} is positive, since {why}"
