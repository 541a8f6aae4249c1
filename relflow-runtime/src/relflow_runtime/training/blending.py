"""Adds the members to a trained network: fits them, weighs them on validation, and fits them again with its rows."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, get_args

import numpy as np
import torch

from relflow.datatype import checks
from relflow.errors import logger
from relflow.plugins.advice import Role
from relflow.schema.nodes import RequestBase
from relflow_runtime.batching.encoder import Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.examples import classes_in_sample
from relflow_runtime.blend.learning import MAX_CLASSES, MIN_TRAINING_ANSWERS, MIN_VALIDATION_ANSWERS, Clock
from relflow_runtime.blend.levels import readable
from relflow_runtime.blend.members import Members, Target, Task
from relflow_runtime.blend.second_process import SecondProcess
from relflow_runtime.blend.teaching import TOO_FEW_ANSWERS, TOO_MANY_CLASSES, Show, Taught, Teacher, say_why_alone
from relflow_runtime.inference.evaluation import refitted_rows
from relflow_runtime.inference.executor import Executor
from relflow_runtime.splits.streamed import Split, Stream
from relflow_runtime.training.progress import activity
from relflow_runtime.training.weighing import weighed

#: Every slot of a target's vocabulary gets a score in each prediction.
_MAX_SLOTS = 1_000
#: Under a time limit, the share of what is left that weighing may take.
_WEIGHING_SHARE = 0.5
#: Importing the libraries and choosing the features cannot be cut short, and take about so long.
_MIN_SECONDS = 2.0


class Blending:
    """In a `with` block, call `add` after the network has trained. Wherever Ctrl-C stops it, the model is whole.

    `begin` may come before the network trains, so that the members learn meanwhile.

    `show` is told what is being done. `end` is when all must be over, by `time.time`.
    """

    def __init__(
        self, model: Executor, train: Split, validate: Split | None, feed: Feed, seed: int, end: float
    ) -> None:
        self.model, self.train, self.validate, self._feed, self.seed = model, train, validate, feed, seed
        self.clock, self._exits = Clock(end), ExitStack()
        self._second: SecondProcess[Taught] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def feed(self) -> Feed:
        return self._feed.knowing(self.model.network)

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
            return TOO_FEW_ANSWERS
        if task == "classes" and classes_in_sample(leaf, self.train, self._encoder, self.feed) > MAX_CLASSES:
            return TOO_MANY_CLASSES
        return "no time is left for trees" if time.time() + _MIN_SECONDS > self.clock.end else None

    @property
    def _encoder(self) -> Encoder:
        return Encoder.of(self.model.network)

    @cached_property
    def _teacher(self) -> Teacher | None:
        """None if no target can have members."""
        tasks = {}
        for address, obstacle in self.obstacles().items():
            if obstacle is None:
                tasks[address] = self.model.decoder(address).task
            else:
                say_why_alone(address, obstacle)
        if not tasks or self.validate is None:
            return None
        return Teacher(self._encoder, self.feed, tasks, self.train, self.validate, self.seed, self.clock)

    def begin(self, progress: bool) -> None:
        """Have a second process fit the members, with half of torch's threads, until `add` needs them.

        The halves stay fixed while the network trains, since torch's sums depend on its number of threads.
        """
        if (teacher := self._teacher) is None:
            return
        # The user's steps, and the connections that a stream is read through, may not survive a fork.
        if self.feed.steps or any(isinstance(each, Stream) for each in (self.train, self.validate)):
            with activity(progress) as show:
                teacher.read(show)
        threads, self._second = torch.get_num_threads(), SecondProcess()
        self._exits.callback(self._second.end)
        self._exits.callback(torch.set_num_threads, threads)
        torch.set_num_threads(threads - threads // 2)
        self._second.start(partial(teacher.teach_and_refit, threads // 2))

    def add(self, show: Show) -> None:
        """Give the model the members that earn a weight on validation, in place of any that it has."""
        if (teacher := self._teacher) is None:
            self.model.blend.members = None
            return
        taught = self._taught(teacher, show)
        self.model.blend.members = None
        if (members := self._weighed(teacher, taught, show)) is None:
            return
        self.model.blend.members = members.pruned()
        for address, target in members.targets.items():
            if taught.refitted is not None:
                again = {name: taught.refitted[address][name] for name in target.members}
            elif teacher.has_time_to_refit(address, target.members):
                show(f"Refitting the trees for {address} with the validation rows")
                again = teacher.refit(address, target.members)
            else:
                continue
            members = replace(
                members,
                targets=members.targets | {address: replace(target, members=again)},
                validation=members.validation | {address: members.validation[address] | {"refitted": True}},
                refitted_on=members.refitted_on or refitted_rows(self.model, members, teacher.validate, self.feed),
            )
            self.model.blend.members = members.pruned()

    def _taught(self, teacher: Teacher, show: Show) -> Taught:
        if self._second is not None:
            show(f"Growing trees for {', '.join(teacher.tasks)}")
            taught = self._second.result()
            self._exits.close()  # All threads are this process's again.
            if taught is not None:
                return taught
            # If the work itself fails, doing it here raises the error.
            logger.info("The process that grew the trees has stopped, so they are grown again.")
        return teacher.teach(show, torch.get_num_threads())

    def _weighed(self, teacher: Teacher, taught: Taught, show: Show) -> Members | None:
        """With all features, which the second fits are numbered by. None if no member earns a weight."""
        targets = {at: target for at in taught.targets if (target := self._for_network(at, taught))}
        if not targets:
            return None
        show("Weighing the trees against the network")
        fields = readable(self.model.schema)
        vocabularies = {at: leaf.vocabulary for at, leaf in self.model.network.leaves.items() if at in fields}
        codes = {str(at): taught.codes.of_slots(at, each) for at, each in vocabularies.items() if each is not None}
        members = Members(fields, codes, taught.plan, targets, {})
        members = weighed(self.model, members, teacher.validate, self.feed, self.clock.share(_WEIGHING_SHARE))
        return members if members.targets else None

    def _for_network(self, address: str, taught: Taught) -> Target | None:
        """A target's members, with their classes in the order of the decoder's."""
        target, classes = taught.targets[address], taught.classes[address]
        if target.task != "classes":
            return target
        vocabulary = self.model.network.leaves[address].vocabulary
        if vocabulary is not None and len(vocabulary) > _MAX_SLOTS:
            say_why_alone(address, f"its vocabulary has over {_MAX_SLOTS:,} labels")
            return None
        codes = np.arange(classes.max() + 1) if vocabulary is None else taught.codes.of_slots(address, vocabulary)
        return replace(target, classes=np.where(np.isin(codes, classes), classes.searchsorted(codes), -1))
