"""What a backtest found."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, time

from relflow_tools.rivals.contests import Contest


def shown(cutoff: datetime | float) -> str:
    if not isinstance(cutoff, datetime):
        return f"{cutoff:.15g}"
    return cutoff.date().isoformat() if cutoff.time() == time() else cutoff.isoformat(" ", "seconds")


@dataclass(frozen=True)
class Fold:
    """One training, and how it did.

    Attributes:
        cutoff: When it stands.
        trained: How many records had their answers by then. Those that validated the model are among them.
        scored: How many records it was scored on.
        contests: The model against its rivals, for each target.
    """

    cutoff: datetime | float
    trained: int
    scored: int
    contests: tuple[Contest, ...]

    @property
    def label(self) -> str:
        return shown(self.cutoff)


@dataclass(frozen=True)
class Series:
    """One target's contests, oldest first."""

    address: str
    metric: str
    higher_is_better: bool
    rounds: list[tuple[Fold, Contest]]

    @property
    def rivals(self) -> list[str]:
        return list(dict.fromkeys(each.rival for _, contest in self.rounds for each in contest.standings))

    @property
    def outcomes(self) -> Counter[str]:
        """Against each cutoff's best rival."""
        return Counter(contest.standings[0].outcome for _, contest in self.rounds)

    @property
    def headline(self) -> str:
        *first, last = (f"{outcome} at {count}" for outcome, count in self.outcomes.most_common())
        counts = f"{', '.join(first)} and {last}" if first else last
        return f"Against the best rival, the model is {counts} of the {len(self.rounds)} cutoffs."


@dataclass(frozen=True)
class Backtest:
    """The folds, oldest first, and notes on what was left out or is doubtful."""

    folds: tuple[Fold, ...]
    notes: tuple[str, ...] = ()

    @property
    def series(self) -> list[Series]:
        """One for each target, or more if its metric changed, as when few early numbers were taken for classes."""
        found: dict[tuple[str, str, bool], Series] = {}
        for fold in self.folds:
            for contest in fold.contests:
                key = contest.address, contest.metric, contest.higher_is_better
                found.setdefault(key, Series(*key, [])).rounds.append((fold, contest))
        return list(found.values())
