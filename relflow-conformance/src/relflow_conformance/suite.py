"""The class that an author subclasses. It turns the rules that apply into test methods."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import pyarrow as pa
from hypothesis.strategies import SearchStrategy

from relflow.errors import PluginError
from relflow_conformance.rule import Rule
from relflow_conformance.rules import (
    basics,
    blending,
    encoding,
    export,
    learning,
    masking,
    predictions,
    processes,
    state,
    tools,
)
from relflow_conformance.subject import Companions, Subject

RULES = tuple(
    each
    for topic in (basics, encoding, masking, tools, learning, predictions, state, export, blending, processes)
    for each in vars(topic).values()
    if isinstance(each, Rule)
)
_CLAIMS = {"processes": ("fork", "spawn", "ddp"), "devices": ("cpu", "cuda")}
_RESERVED = ("value", "hide", "skip", "cue", "items", "answer", "veil", "embedding")


class Conformance:
    """Subclass this under a name that starts with `Test`, and pytest collects one test for each rule that applies.

    Attributes:
        datatype: The extension's name.
        values: A Hypothesis strategy for valid Python values. It must give at least two different ones besides None.
        options: Options for the request.
        arrow_type: The Arrow type of the values. By default, it is inferred from them.
        companions: Leaves that the datatype needs at the root, from name to `(datatype, options, values)`.
            `Number(by="/kind")` takes `{"kind": ("category", {}, st.sampled_from(["a", "b"]))}`.
        processes: The process modes that the datatype supports, of "fork" and "spawn" for data workers, and "ddp" for
            training in two processes.
        devices: The devices that it supports, of "cpu" and "cuda". One that is absent is not checked.
        seed: Decides the values, the records and the weights.
        prediction_error: A method `(self, value, output, **companions)` that says how far a prediction, as a dict, is
            from a value. By default, `compare` and the output's members of the same name and kind say so.
            With this, predictions must have at most half the mean error that they would have if they were shuffled.
        comparable: False if nothing that the datatype writes can be held against the values.
        ranks_timeout: The seconds after which ranks that are still training are taken to hang.
    """

    datatype: ClassVar[str]
    values: ClassVar[SearchStrategy[Any]]
    options: ClassVar[Mapping[str, Any]] = {}
    arrow_type: ClassVar[pa.DataType | None] = None
    companions: ClassVar[Companions] = {}
    processes: ClassVar[tuple[str, ...]] = ("fork",)
    devices: ClassVar[tuple[str, ...]] = ("cpu",)
    seed: ClassVar[int] = 0
    prediction_error: ClassVar[Callable[..., float] | None] = None
    comparable: ClassVar[bool] = True
    ranks_timeout: ClassVar[float] = 120

    _subject: ClassVar[Subject]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "datatype") and not cls.__name__.startswith("Test"):
            return  # A base that shares settings among suites.
        _check_declaration(cls)
        claims = frozenset((*cls.processes, *cls.devices, *["comparable"] * cls.comparable))
        error = cls.prediction_error and cls().prediction_error
        cls._subject = Subject(
            cls.datatype,
            cls.values,
            cls.options,
            cls.arrow_type,
            cls.companions,
            claims,
            cls.seed,
            cls.ranks_timeout,
            error,
        )
        for each in RULES:
            name = f"test_{each.name}"
            if each.applies(cls._subject):
                setattr(cls, name, _test(each))
            elif hasattr(cls, name):
                setattr(cls, name, None)

    @classmethod
    def teardown_class(cls) -> None:
        cls._subject.release()


def _test(rule: Rule) -> Callable[[Conformance], None]:
    def test(self: Conformance) -> None:
        __tracebackhide__ = True
        if len(self._subject.pool.values) < 2:
            raise PluginError(f"{type(self).__name__}.values gives fewer than two values. Widen the strategy.")
        rule.run(self._subject)

    test.__name__, test.__doc__ = f"test_{rule.name}", rule.statement
    return test


def _check_declaration(suite: type[Conformance]) -> None:
    title = suite.__name__
    if not isinstance(getattr(suite, "datatype", None), str):
        raise PluginError(f'{title} names no datatype. Set datatype to the name of the extension, such as "money".')
    if not isinstance(getattr(suite, "values", None), SearchStrategy):
        raise PluginError(f"{title}.values is not a Hypothesis strategy. Set it to one, such as st.integers(0, 9).")
    for attribute, known in _CLAIMS.items():
        if not set(claimed := getattr(suite, attribute)) <= set(known):
            raise PluginError(f"{title}.{attribute} is {claimed!r}. Give a tuple with any of {known}.")
    if not (suite.prediction_error is None or callable(suite.prediction_error)):
        raise PluginError(f"{title}.prediction_error is not a method. Define it with (self, value, output).")
    if not isinstance(suite.comparable, bool):
        raise PluginError(f"{title}.comparable is {suite.comparable!r}. Set it to True or False.")
    if not isinstance(suite.ranks_timeout, int | float) or not 0 < suite.ranks_timeout < math.inf:
        raise PluginError(f"{title}.ranks_timeout is {suite.ranks_timeout!r}. Give a number of seconds above 0.")
    for name in suite.companions.keys() & _RESERVED:
        raise PluginError(f"{title}.companions uses the name {name!r}, which the suite's records have. Rename it.")
