"""How a model did beside its rivals, on the same answers."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["ahead", "level", "behind"]


@dataclass(frozen=True)
class Standing:
    """The model against one rival. A positive `lead` favours the model, and `low` to `high` is its 95% interval."""

    rival: str
    score: float
    lead: float
    low: float
    high: float

    @property
    def outcome(self) -> Outcome:
        return "ahead" if self.low > 0 else "behind" if self.high < 0 else "level"


@dataclass(frozen=True)
class Contest:
    """One target.

    Attributes:
        address: The target's.
        metric: What the scores are, such as "log_loss", "rmse" or "ndcg_at_10".
        higher_is_better: Of that metric.
        score: The model's.
        standings: One for each rival, the best rival first.
        answers: How many were scored.
        resampled: The columns whose entities the bootstrap drew, or none if it drew records.
        few_entities: Whether so few of those hold most answers that even a large lead may count as level.
        network: If the model is a blend, how it stands against its own network alone. That is not a rival.
    """

    address: str
    metric: str
    higher_is_better: bool
    score: float
    standings: tuple[Standing, ...]
    answers: int
    resampled: tuple[str, ...] = ()
    few_entities: bool = False
    network: Standing | None = None
