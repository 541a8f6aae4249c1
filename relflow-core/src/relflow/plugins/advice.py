"""What a datatype answers when it is asked whether a column suits it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from relflow.errors import PluginError


@dataclass(frozen=True)
class Suggestion:
    """A datatype's bid for a column. The highest score wins.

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
