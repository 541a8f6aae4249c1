"""Adds the members to a trained network: fits them, weighs them on validation, and fits them again with its rows."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from relflow.datatype import checks
from relflow.plugins.advice import Role
from relflow.schema.nodes import RequestBase
from relflow.tokens import Strata
from relflow_data.tabular.boosting import Settings
from relflow_runtime.batching.encoder import Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.crew import Crew, Job, Stop
from relflow_runtime.blend.examples import Reader, Table, classes_in_sample
from relflow_runtime.blend.learners import binned_for
from relflow_runtime.blend.learning import MAX_CLASSES, MIN_TRAINING_ANSWERS, MIN_VALIDATION_ANSWERS, Clock, Student
from relflow_runtime.blend.levels import readable
from relflow_runtime.blend.members import Member, Members, Target, Task
from relflow_runtime.inference.evaluation import refitted_rows
from relflow_runtime.inference.executor import Executor
from relflow_runtime.splits.streamed import Split
from relflow_runtime.training.weighing import say_why_alone, weighed

#: Every slot of a target's vocabulary gets a score in each prediction.
_MAX_SLOTS = 1_000
#: Under a time limit, the shares of what is left for reading each split, for the first fits, and for weighing.
_READING_SHARE, _LEARNING_SHARE, _WEIGHING_SHARE = 0.3, 0.5, 0.5
#: Importing the libraries and choosing the features cannot be cut short, and take about so long.
_MIN_SECONDS = 2.0
#: Where not all rows fit in memory, validation's may take this share of it, and whatever training's leave.
_VALIDATION_ROOM = 0.1
#: A second fit may take this many times as long as its further rows and rounds would suggest.
_REFIT_MARGIN = 1.25
_TOO_MANY_CLASSES = f"it has over {MAX_CLASSES} classes"
_TOO_FEW_ANSWERS = (
    f"trees need {MIN_TRAINING_ANSWERS} answers to train on, not all the same, "
    f"and {MIN_VALIDATION_ANSWERS} to validate on"
)


class Blending:
    """Call `learn`, `weigh` and `refit` in turn. Wherever Ctrl-C stops them, the model is whole.

    `begin` may come first, even before the network trains. The `crew` then fits the members meanwhile.

    Each takes `show`, which is told what is being done. `end` is when all must be over, by `time.time`.
    """

    def __init__(
        self, model: Executor, train: Split, validate: Split | None, feed: Feed, seed: int, end: float, crew: Crew
    ) -> None:
        self.model, self.train, self.validate, self.feed, self.seed = model, train, validate, feed, seed
        self.clock, self.students = Clock(end), dict[str, Student]()
        self.crew, self.begun = crew, False
        #: By the target's address and the member's name.
        self.fits, self.refits = dict[tuple[str, str], Job](), dict[tuple[str, str], Job]()

    def obstacles(self) -> dict[str, str | None]:
        """For each target, why it cannot have members, as far as that shows before all rows are read. Or None."""
        return {str(leaf.address): self._obstacle(leaf) for leaf in self.model.schema.targets if leaf.always_hidden}

    def _obstacle(self, leaf: RequestBase) -> str | None:
        task = self.model.decoder(leaf.address).task
        if task is None:
            return f"trees have no way to learn this {leaf.type}"
        if task not in get_args(Task):
            raise checks.fault(leaf, f"its Decoder has task={task!r}. Choose one of {get_args(Task)}, or None.")
        if (option := leaf.option_for(Role.excludes_held)) and getattr(leaf, option):
            return f"trees cannot follow {option}"
        if len(leaf.enclosing_scopes) > 1:
            return "it is in a list, and trees give one answer for each record"
        if readable(self.model.schema) == ("/",):
            return "trees can read none of the inputs"
        if self.validate is None:
            return "trees need rows to validate on"
        if not self.feed.steps and (
            len(self.train) < MIN_TRAINING_ANSWERS or len(self.validate) < MIN_VALIDATION_ANSWERS
        ):
            return _TOO_FEW_ANSWERS
        if task == "classes" and classes_in_sample(leaf, self.train, self._encoder, self.feed) > MAX_CLASSES:
            return _TOO_MANY_CLASSES
        return "no time is left for trees" if time.time() + _MIN_SECONDS > self.clock.end else None

    @property
    def _encoder(self) -> Encoder:
        return Encoder.of(self.model.network)

    def begin(self, show: Callable[[str], None]) -> None:
        """Read the rows, in this thread since that runs the user's steps and plugins, and give the crew the fits."""
        self.begun, targets = True, []
        for address, obstacle in self.obstacles().items():
            if obstacle is None:
                targets.append(self.model.schema.leaf(address))
            else:
                say_why_alone(address, obstacle)
        if not targets:
            return
        show("Reading the rows for the trees")
        self.reader = Reader(self._encoder, self.feed, targets, self.train)
        table, trained = self._read()
        labelled = np.flatnonzero(self.reader.plan.labelled()).tolist()
        base = Settings("binary", labelled=labelled, seed=self.seed, threads=self.crew.threads)
        binned = None if table is None else binned_for(table, base)
        for leaf in targets:
            address, task = str(leaf.address), self.model.decoder(leaf.address).task
            if not (table and binned and (student := Student.of(table, binned, trained, address, task))):
                answers = np.zeros(0) if table is None or task != "classes" else table.answers[address][:trained]
                many = len(np.unique(answers[~np.isnan(answers)])) > MAX_CLASSES
                say_why_alone(address, _TOO_MANY_CLASSES if many else _TOO_FEW_ANSWERS)
                continue
            self.students[address] = student
        members = [(address, name) for address, student in self.students.items() for name in student.learners]
        for done, key in enumerate(members):
            share = _LEARNING_SHARE / (len(members) - done * _LEARNING_SHARE)
            self.fits[key] = self.crew.add(partial(self._fit, *key, share))
        if self.clock.end == np.inf:
            # A second thread need not wait to hear which members earn a weight.
            self.refits = {key: self.crew.add(partial(self._refit, *key)) for key in members}

    def _fit(self, address: str, name: str, share: float, dropped: Stop) -> Member:
        late = self.clock.share(share)
        return self.students[address].learn(name, lambda: late() or dropped())

    def _refit(self, address: str, name: str, dropped: Stop) -> Member:
        self.fits[address, name].result()
        return self.students[address].relearned(name, dropped)

    def learn(self, show: Callable[[str], None]) -> None:
        """Fit the members on training's rows. The model does not change."""
        if not self.begun:
            self.begin(show)
        for address, student in self.students.items():
            show(f"Growing trees for {address}")
            student.target.members.update(Job.results({name: self.fits[address, name] for name in student.learners}))

    def _read(self) -> tuple[Table | None, int]:
        """As many rows as fit in memory, and how many of those, the first, are training's. None if steps leave none."""
        assert self.validate is not None
        reader, room = self.reader, self.reader.room
        held = min(len(self.validate), max(int(_VALIDATION_ROOM * room), room - len(self.train)))
        train = reader.read(self.train, Strata.train, room - held, self.clock.share(_READING_SHARE))
        validate = reader.read(self.validate, Strata.validate, held, self.clock.share(_READING_SHARE))
        return (None, 0) if train is None or validate is None else (Table.joined([train, validate]), len(train))

    def weigh(self, show: Callable[[str], None]) -> None:
        """Give the model the members that earn a weight on validation, in place of any that it has."""
        model = self.model
        model.blend.members = None
        targets = {at: target for at, student in self.students.items() if (target := self._for_network(at, student))}
        if not targets or self.validate is None:
            return
        show("Weighing the trees against the network")
        vocabularies = {at: leaf.vocabulary for at, leaf in model.network.leaves.items() if at in self.reader.fields}
        codes = {str(at): self.reader.codes(at, each) for at, each in vocabularies.items() if each is not None}
        members = Members(self.reader.fields, codes, self.reader.plan, targets, {})
        #: With all features, which the second fits are numbered by.
        self.unpruned = weighed(model, members, self.validate, self.feed, self.clock.share(_WEIGHING_SHARE))
        model.blend.members = self.unpruned.pruned() if self.unpruned.targets else None

    def refit(self, show: Callable[[str], None]) -> None:
        """Fit the model's members again with the validation rows too, for each target that there is time for."""
        if self.model.blend.members is None or self.validate is None:
            return
        for (address, name), job in self.refits.items():
            job.dropped = address not in self.unpruned.targets or name not in self.unpruned.targets[address].members
        members = self.unpruned
        for address, target in self.unpruned.targets.items():
            student = self.students[address]
            growth = (len(student.lesson.both) / len(student.lesson.train)) ** 2  # More rows, and as many more rounds.
            seconds = _REFIT_MARGIN * growth * sum(student.seconds[name] for name in target.members)
            if time.time() + seconds < self.clock.end:
                show(f"Refitting the trees for {address} with the validation rows")
                jobs = {
                    name: self.refits.get((address, name)) or self.crew.add(partial(self._refit, address, name))
                    for name in target.members
                }
                rows = members.refitted_on or refitted_rows(self.model, members, self.validate, self.feed)
                members = replace(
                    members,
                    targets=members.targets | {address: replace(target, members=Job.results(jobs))},
                    validation=members.validation | {address: members.validation[address] | {"refitted": True}},
                    refitted_on=rows,
                )
                self.model.blend.members = members.pruned()

    def _for_network(self, address: str, student: Student) -> Target | None:
        """The student's members, with their classes in the order of the decoder's."""
        if student.target.task != "classes":
            return student.target
        vocabulary = self.model.network.leaves[address].vocabulary
        if vocabulary is not None and len(vocabulary) > _MAX_SLOTS:
            say_why_alone(address, f"its vocabulary has over {_MAX_SLOTS:,} labels")
            return None
        codes = np.arange(student.classes.max() + 1) if vocabulary is None else self.reader.codes(address, vocabulary)
        places = np.where(np.isin(codes, student.classes), student.classes.searchsorted(codes), -1)
        return replace(student.target, classes=places)
