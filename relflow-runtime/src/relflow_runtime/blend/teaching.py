"""Reads the rows and fits every target's members, for which the network need not have learned anything."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from relflow.errors import logger
from relflow.tokens import Strata
from relflow_data.tabular.aggregates import Plan
from relflow_data.tabular.boosting import Settings
from relflow_runtime.batching.encoder import Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.examples import Codes, Reader, Table
from relflow_runtime.blend.learners import binned_for
from relflow_runtime.blend.learning import MAX_CLASSES, MIN_TRAINING_ANSWERS, MIN_VALIDATION_ANSWERS, Clock, Student
from relflow_runtime.blend.members import Member, Target, Task
from relflow_runtime.blend.second_process import Stop
from relflow_runtime.splits.streamed import Split

Show: TypeAlias = Callable[[str], None]

#: Under a time limit, the shares of what is left for reading each split, and for the first fits.
_READING_SHARE, _LEARNING_SHARE = 0.3, 0.5
#: Where not all rows fit in memory, validation's may take this share of it, and whatever training's leave.
_VALIDATION_ROOM = 0.1
#: A second fit may take this many times as long as its further rows and rounds would suggest.
_REFIT_MARGIN = 1.25
TOO_MANY_CLASSES = f"it has over {MAX_CLASSES} classes"
TOO_FEW_ANSWERS = (
    f"trees need {MIN_TRAINING_ANSWERS} answers to train on, not all the same, "
    f"and {MIN_VALIDATION_ANSWERS} to validate on"
)


def say_why_alone(address: str, reason: str) -> None:
    logger.info(f"The network predicts {address} alone, since {reason}.")


@dataclass(frozen=True)
class Taught:
    """The members as training's rows have left them, by their target's address. It holds no rows."""

    plan: Plan
    codes: Codes
    targets: Mapping[str, Target]
    classes: Mapping[str, np.ndarray]  # the answers that training has, ascending
    #: The members fitted again with validation's rows, if that was done before any had a weight.
    refitted: Mapping[str, Mapping[str, Member]] | None = None


@dataclass(eq=False)
class Teacher:
    """The `tasks` are by the targets' addresses. `show` is told what is being done."""

    encoder: Encoder
    feed: Feed
    tasks: Mapping[str, Task]
    train: Split
    validate: Split
    seed: int
    clock: Clock
    students: dict[str, Student] = field(default_factory=dict)
    _rows: tuple[Reader, Table | None, int] | None = None

    def read(self, show: Show, dropped: Stop = lambda: False) -> tuple[Reader, Table | None, int]:
        """As many rows as fit in memory, unless steps leave none, and how many of those, the first, are training's."""
        if self._rows is None:
            show("Reading the rows for the trees")
            reader = Reader(self.encoder, self.feed, list(map(self.encoder.schema.leaf, self.tasks)), self.train)
            held = min(len(self.validate), max(int(_VALIDATION_ROOM * reader.room), reader.room - len(self.train)))
            train = reader.read(self.train, Strata.train, reader.room - held, self.clock.share(_READING_SHARE, dropped))
            validate = reader.read(self.validate, Strata.validate, held, self.clock.share(_READING_SHARE, dropped))
            table = None if train is None or validate is None else Table.joined([train, validate])
            self._rows = reader, table, len(train or ())
        return self._rows

    def teach(self, show: Show, threads: int, dropped: Stop = lambda: False) -> Taught:
        """Fit the members on training's rows. Trees grow in so many `threads`, which does not change them."""
        reader, table, trained = self.read(show, dropped)
        labelled = np.flatnonzero(reader.plan.labelled()).tolist()
        base = Settings("binary", labelled=labelled, seed=self.seed, threads=threads)
        binned = None if table is None else binned_for(table, base)
        for address, task in self.tasks.items():
            if table and binned and (student := Student.of(table, binned, trained, address, task)):
                self.students[address] = student
            else:
                answers = np.zeros(0) if table is None or task != "classes" else table.answers[address][:trained]
                many = len(np.unique(answers[~np.isnan(answers)])) > MAX_CLASSES
                say_why_alone(address, TOO_MANY_CLASSES if many else TOO_FEW_ANSWERS)
        fits = sum(len(student.learners) for student in self.students.values())
        shares = (_LEARNING_SHARE / (fits - done * _LEARNING_SHARE) for done in range(fits))
        for address, student in self.students.items():
            show(f"Growing trees for {address}")
            for name in student.learners:
                student.target.members[name] = student.learn(name, self.clock.share(next(shares), dropped))
        targets = {address: student.target for address, student in self.students.items()}
        return Taught(reader.plan, reader.codes, targets, {at: each.classes for at, each in self.students.items()})

    def refit(self, address: str, names: Collection[str], dropped: Stop = lambda: False) -> dict[str, Member]:
        """These of a target's members, fitted again with validation's rows too."""
        return {name: self.students[address].relearned(name, dropped) for name in names}

    def has_time_to_refit(self, address: str, names: Collection[str]) -> bool:
        student = self.students[address]
        growth = (len(student.lesson.both) / len(student.lesson.train)) ** 2  # More rows, and as many more rounds.
        return time.time() + _REFIT_MARGIN * growth * sum(student.seconds[name] for name in names) < self.clock.end

    def teach_and_refit(self, threads: int, dropped: Stop) -> Taught:
        """All at once, for a second process, which need not wait to hear which members earn a weight."""
        taught = self.teach(lambda _: None, threads, dropped)
        return replace(
            taught, refitted={at: self.refit(at, each.members, dropped) for at, each in taught.targets.items()}
        )
