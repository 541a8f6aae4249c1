"""The fitted members of a model, and the scores that they give."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from relflow_data.tabular.aggregates import Plan, features
from relflow_data.tabular.arrays import NUMPY, Array, Arrays
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.levels import Level
from relflow_data.tabular.linear import Linear
from relflow_data.tabular.regression import Regression
from relflow_runtime.blend.refitted_rows import RefittedRows

#: What a decoder may declare as its `task`.
Task = Literal["binary", "classes", "number"]
Member: TypeAlias = Forest | Linear | Regression
NETWORK, TREES, RANDOM_TREES = "network", "boosted trees", "randomised trees"
LINEAR, LABEL_COUNTS = "linear model", "label counts"
#: The log of the chance that a member gives a label which was never an answer.
NEVER = -14.0


def padded(logits: np.ndarray, classes: int, weight: float = 1.0) -> np.ndarray:
    """With rows for the decoder's last classes, if the members know nothing of those."""
    lacking = classes - len(logits)
    return np.pad(logits, ((0, lacking), (0, 0)), constant_values=NEVER * weight) if lacking else logits


@dataclass(frozen=True, eq=False)
class Target:
    """The members for one target.

    Attributes:
        task: What its decoder declares.
        members: By name.
        weights: By name, the network's too. They are not negative, and sum to one.
        centre: For a number, what the members' scores are added to, after they are multiplied by `spread`.
        spread: See `centre`.
        classes: For classes, the members' class for each of the decoder's, or -1.
    """

    task: Task
    members: dict[str, Member]
    weights: dict[str, float]
    centre: float = 0.0
    spread: float = 1.0
    classes: np.ndarray | None = None

    def scores(self, records: Level, matrix: Array, arrays: Arrays = NUMPY) -> dict[str, Array]:
        """Each member's `(1, records)` log odds or numbers in doubles, or its `(classes, records)` logits."""
        found = {}
        for name, member in self.members.items():
            if isinstance(member, Forest):
                raw = arrays.forest(member, matrix)
            else:
                raw = member.scores(matrix if isinstance(member, Linear) else records, arrays)
            found[name] = self._for_decoder(raw, member.outputs, arrays)
        return found

    def weighted(self, scores: dict[str, Array]) -> Array:
        """The members' share of the blend."""
        terms = [each * self.weights[name] for name, each in scores.items()]
        return sum(terms[1:], terms[0])

    def _for_decoder(self, raw: Array, outputs: int, arrays: Arrays) -> Array:
        if self.task == "number":
            return arrays.doubles(raw) * self.spread + self.centre
        if self.classes is None:
            return raw
        zeros = raw[np.array([0])] * 0
        logits = arrays.log_softmax(arrays.cat([zeros, raw]) if outputs == 1 else raw)
        return arrays.cat([logits, zeros + NEVER])[self.classes]


@dataclass(frozen=True, eq=False)
class Members:
    """All that a model has beside its network.

    Attributes:
        fields: The addresses of the lists and the inputs that they read.
        codes: For each input with a vocabulary, the members' code for each slot, or -1.
        plan: The features that the trees read.
        targets: By address, those that have members.
        validation: By address, the `weights`, and the metrics of the `blend` and of the `network` alone, as JSON.
        refitted_on: Knows the validation rows again, if some members were fitted on them. It is never exported.
    """

    fields: tuple[str, ...]
    codes: dict[str, np.ndarray]
    plan: Plan
    targets: dict[str, Target]
    validation: dict[str, Any]
    refitted_on: RefittedRows | None = None

    def scores(self, records: Level, arrays: Arrays = NUMPY) -> dict[str, dict[str, Array]]:
        """By the target's address and the member's name."""
        matrix = features(records, self.plan, arrays)
        return {address: target.scores(records, matrix, arrays) for address, target in self.targets.items()}

    def pruned(self) -> Self:
        """The same, without the features that no member reads."""
        fitted = [each for target in self.targets.values() for each in target.members.values()]
        used = np.unique(
            np.concatenate([np.arange(0), *(each.used() for each in fitted if not isinstance(each, Regression))])
        )
        places = used.searchsorted(np.arange(used.max(initial=0) + 1))

        def narrowed(target: Target) -> Target:
            members = target.members.items()
            return replace(
                target, members={n: m if isinstance(m, Regression) else m.renumbered(places) for n, m in members}
            )

        targets = {address: narrowed(target) for address, target in self.targets.items()}
        return replace(self, plan=self.plan.only(used), targets=targets)
