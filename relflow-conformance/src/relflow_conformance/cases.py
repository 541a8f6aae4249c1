"""Records around the values under test: how they are generated, turned into Arrow, and made smaller."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from random import Random
from typing import Any, Self

import hypothesis
import pyarrow as pa
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from relflow_conformance.probe import CLASSES

#: The length of each branch from the root to the leaf. None is a struct.
Shape = tuple[int | None, ...]
SHAPES: tuple[Shape, ...] = ((), (3,), (2, None, 3))
_DRAWS = 60
#: How many layouts of records Hypothesis draws, and how many are checked. Each of those needs a model of its own.
_LAYOUTS_DRAWN, _LAYOUTS_CHECKED = 30, 3


def _examples(strategy: SearchStrategy[Any], seed: int, count: int) -> list[Any]:
    found = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(value: Any) -> None:
        found.append(value)

    collect()
    return found


@dataclass(frozen=True)
class Pool:
    """Distinct values of one strategy, the simplest first, and their Arrow type."""

    values: tuple[Any, ...]
    type: pa.DataType

    @classmethod
    def draw(cls, strategy: SearchStrategy[Any], seed: int, datatype: pa.DataType | None = None) -> Self:
        distinct = {repr(value): value for value in _examples(strategy, seed, _DRAWS)}
        values = tuple(value for value in distinct.values() if value is not None)
        return cls(values, pa.array(values).type if datatype is None else datatype)

    def other(self, value: Any) -> Any:
        """The value that follows `value`, or the last one for a null."""
        place = next((place for place, each in enumerate(self.values) if each is value), -2)
        return self.values[(place + 1) % len(self.values)]


@dataclass(frozen=True)
class Item:
    """One position of the leaf, the flags that its masks read, and a sibling input."""

    value: Any
    hide: bool = False
    skip: bool = False
    cue: int = 0


@dataclass(frozen=True)
class Row:
    """`tree` is an Item inside one list for each repeated branch. `veil` hides the companions."""

    tree: Any
    companions: Mapping[str, Any] = field(default_factory=dict)
    answer: int = 0
    veil: bool = False


@dataclass(frozen=True)
class Case:
    shape: Shape
    rows: tuple[Row, ...]

    @property
    def address(self) -> str:
        return "/items" * len(self.shape) + "/value"

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(length for length in self.shape if length is not None)

    def kept(self) -> Iterator[tuple[Row, Item]]:
        """The items that overflow leaves, in order."""

        def walk(tree: Any, lengths: tuple[int, ...]) -> list[Item]:
            if not lengths:
                return [tree]
            return [item for child in (tree or [])[-lengths[0] :] for item in walk(child, lengths[1:])]

        return ((row, item) for row in self.rows for item in walk(row.tree, self.lengths))

    def changed(self, change: Callable[[Item], Item]) -> Self:
        def walk(tree: Any) -> Any:
            return change(tree) if isinstance(tree, Item) else tree and [walk(child) for child in tree]

        return replace(self, rows=tuple(replace(row, tree=walk(row.tree)) for row in self.rows))

    def smaller(self, simplest: Any) -> Iterator[Self]:
        """Cases with fewer rows, then with one row made simpler."""
        for rows in _fewer(self.rows):
            if rows:
                yield replace(self, rows=tuple(rows))
        for place, row in enumerate(self.rows):
            plain = [replace(row, veil=False, answer=0)] if row.veil or row.answer else []
            for simpler in (*plain, *(replace(row, tree=tree) for tree in _simpler(row.tree, simplest))):
                yield replace(self, rows=(*self.rows[:place], simpler, *self.rows[place + 1 :]))


def _fewer(parts: Sequence[Any]) -> Iterator[list[Any]]:
    size = len(parts)
    while size:
        for start in range(0, len(parts), size):
            yield [*parts[:start], *parts[start + size :]]
        size //= 2


def _simpler(tree: Any, simplest: Any) -> Iterator[Any]:
    if isinstance(tree, Item):
        yield from (replace(tree, **{name: False}) for name in ("hide", "skip") if getattr(tree, name))
        if tree.cue:
            yield replace(tree, cue=0)
        if tree.value is not simplest:
            yield replace(tree, value=simplest)
    elif tree:
        yield from _fewer(tree)
        for place, child in enumerate(tree):
            yield from ([*tree[:place], simpler, *tree[place + 1 :]] for simpler in _simpler(child, simplest))


def generate(shape: Shape, rows: int, values: Sequence[Any], companions: Mapping[str, Pool], random: Random) -> Case:
    """Records with nulls, hidden and skipped positions, and lists that are null, empty or too long."""
    supply = itertools.cycle(random.sample(values, len(values)))

    def tree(lengths: tuple[int, ...]) -> Any:
        if not lengths:
            value = None if random.random() < 0.15 else next(supply)
            return Item(value, random.random() < 0.3, random.random() < 0.1, random.randrange(CLASSES))
        return None if random.random() < 0.1 else [tree(lengths[1:]) for _ in range(random.randint(0, lengths[0] + 1))]

    def row() -> Row:
        beside = {name: None if random.random() < 0.1 else random.choice(p.values) for name, p in companions.items()}
        veil = bool(companions) and random.random() < 0.2
        return Row(tree(Case(shape, ()).lengths), beside, random.randrange(CLASSES), veil)

    return Case(shape, tuple(row() for _ in range(rows)))


@st.composite
def _layout(draw: st.DrawFn) -> Case:
    """A nesting, a few rows and their masks. A value is only True or None yet, so that all datatypes share these."""
    shape = tuple(draw(st.lists(st.sampled_from([2, 1, None, 4]), min_size=1, max_size=3).filter(any)))
    flags = st.booleans(), st.sampled_from([False, False, True])
    tree: SearchStrategy[Any] = st.builds(
        Item, st.sampled_from([True, True, None]), *flags, st.integers(0, CLASSES - 1)
    )
    for length in reversed(Case(shape, ()).lengths):
        # Left to itself, Hypothesis makes most lists so short that few items remain.
        tree = st.one_of(
            st.lists(tree, min_size=length, max_size=length + 1), st.lists(tree, max_size=length), st.none()
        )
    row = st.builds(Row, tree, answer=st.integers(0, CLASSES - 1), veil=flags[1])
    return Case(shape, tuple(draw(st.lists(row, min_size=2, max_size=4))))


@cache
def _layouts(seed: int) -> list[Case]:
    """Those with the most different items, each in a shape of its own."""
    ranked = sorted(_examples(_layout(), seed, _LAYOUTS_DRAWN), key=lambda case: len({item for _, item in case.kept()}))
    fullest = {case.shape: case for case in ranked}
    return [case for case in ranked if fullest[case.shape] is case][-_LAYOUTS_CHECKED:]


def drawn(seed: int, values: Sequence[Any], companions: Mapping[str, Pool]) -> Iterator[Case]:
    """Records whose nesting, nulls and masks Hypothesis draws."""
    random = Random(seed)
    for layout in _layouts(seed):
        case = layout.changed(lambda item: replace(item, value=item.value and random.choice(values)))
        rows = (
            replace(
                row,
                companions={name: random.choice(pool.values) for name, pool in companions.items()},
                veil=row.veil and bool(companions),
            )
            for row in case.rows
        )
        yield replace(case, rows=tuple(rows))


def arrow(
    case: Case,
    leaf: Callable[[list[Any]], pa.Array | None],
    companions: Mapping[str, Pool],
    lists: Any = pa.ListArray,
) -> pa.Table:
    """The case as a table. `leaf` makes the column under test from its values, or leaves it out."""

    def columns(trees: list[Any], shape: Shape) -> dict[str, pa.Array]:
        if not shape:
            values = leaf([item.value for item in trees])
            kinds = {"hide": pa.bool_(), "skip": pa.bool_(), "cue": pa.int64()}
            flags = {name: pa.array([getattr(item, name) for item in trees], kind) for name, kind in kinds.items()}
            return flags if values is None else {"value": values, **flags}
        inner = columns(trees if shape[0] is None else [child for tree in trees for child in tree or ()], shape[1:])
        items = pa.StructArray.from_arrays(list(inner.values()), list(inner))
        if shape[0] is None:
            return {"items": items}
        offsets = list(itertools.accumulate((len(tree or ()) for tree in trees), initial=0))
        return {"items": lists.from_arrays(offsets, items, mask=pa.array([tree is None for tree in trees], pa.bool_()))}

    root = {name: pa.array([row.companions[name] for row in case.rows], pool.type) for name, pool in companions.items()}
    if companions:
        root["veil"] = pa.array([row.veil for row in case.rows], pa.bool_())
    root["answer"] = pa.array([row.answer for row in case.rows], pa.int64())
    return pa.table({**columns([row.tree for row in case.rows], case.shape), **root})
