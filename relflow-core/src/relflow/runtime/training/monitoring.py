"""The one number by which a fit compares its validations."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from relflow.errors import SchemaError, closest
from relflow.runtime.scoring.metrics import Scores
from relflow.schema.tree import Schema


@dataclass(frozen=True)
class Monitor:
    """One metric of one target."""

    address: str
    metric: str
    sign: int  # -1 if more is better

    @classmethod
    def of(cls, schema: Schema, monitor: str) -> Self:
        """From a metric's name, which follows its target's address if there are several: "auc" or "/churns/auc"."""
        address, _, metric = monitor.rpartition("/") if isinstance(monitor, str) else ("", "", "")
        targets = {str(leaf.address): leaf for leaf in schema.targets}
        if not metric:
            raise SchemaError(f"monitor={monitor!r} names no metric. Give one that evaluate reports, such as 'loss'.")
        if not address and len(targets) > 1:
            raise SchemaError(f"monitor={monitor!r} could mean any target. Name one: '{next(iter(targets))}/{metric}'.")
        address = "/" + address.removeprefix("/") if address else next(iter(targets))
        if address not in targets:
            raise SchemaError(f"monitor={monitor!r}: {address} is not a target.{closest(address, targets)}")
        rises = any(fnmatchcase(metric, pattern) for pattern in targets[address].extension.maximized)
        return cls(address, metric, -1 if rises else 1)

    def __str__(self) -> str:
        return f"{self.address}/{self.metric}"

    def __call__(self, scores: Scores) -> float:
        """Lower is better."""
        named = scores.get(self.address, {})
        if self.metric not in named:
            raise SchemaError(
                f"monitor={self.metric!r}: validation gave {self.address} no such metric. Choose one of: "
                f"{', '.join(sorted(named.keys() - {'count'}))}; or validate on rows with every kind of answer."
            )
        return self.sign * named[self.metric]
