"""What a datatype tells the tools: which columns suit it, and what its options are for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from relflow.errors import PluginError


class Role(StrEnum):
    """What an option is for, so that tools can use it under any name: `top: Annotated[int, rf.Role.ranking_length]`.

    Attributes:
        ranking_length: How many labels a prediction lists. `explain`, the rivals and the classifier lengthen the list
            to find a label's chance, and take the field's values for labels.
        ranking_filter: Anything else that shortens that list. They switch it off with None.
        horizons: A tuple of the times by which a prediction gives an event's chance. The rivals choose their own.
        kind_field: The name of a sibling whose label says what the value measures. `infer` looks for one.
        label_dropout: The chance that training hides an input's label. Where `suggest` gave it, `infer` raises it for
            labels that a target recommends from.
        excludes_held: If true, a target never gives a label that its record holds. The labels of the items that
            `length` cuts off are then among the candidates, so that the decoder can rule them out.
    """

    ranking_length = auto()
    ranking_filter = auto()
    horizons = auto()
    kind_field = auto()
    label_dropout = auto()
    excludes_held = auto()


@dataclass(frozen=True)
class Suggestion:
    """A datatype's bid for a column. The highest score wins, and of equal ones the first name in the alphabet.

    Attributes:
        score: Above 0 and at most 1. About 0.5 says that the type fits, and 0.9 that the meaning is recognised.
        reason: Why, in a few words that are shown beside the choice.
        options: Options for the request, as JSON could hold them.
    """

    score: float
    reason: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < self.score <= 1:
            raise PluginError(f"A Suggestion's score is above 0 and at most 1, not {self.score}. Decline with None.")
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise PluginError(f"A Suggestion's reason is {self.reason!r}. Say in a few words why the column suits.")
