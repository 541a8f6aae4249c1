"""Builds every candidate for a sample of the training period, and keeps those that quick trees make use of."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_data.column_names import is_text
from relflow_tools.draft.association import explained, ranks
from relflow_tools.draft.effects import Feature, effects
from relflow_tools.draft.fields import Field
from relflow_tools.draft.foretellers import GIVES_AWAY, doubt_foretellers
from relflow_tools.draft.lists import LAST, Listing
from relflow_tools.draft.needed_rows import needed_rows
from relflow_tools.draft.question import MIN_ANSWERS
from relflow_tools.draft.sources import Sources
from relflow_tools.draft.spec_file import Plan, Spec
from relflow_tools.draft.tables import Column, Values, as_numbers
from relflow_tools.nest.memory import Memory
from relflow_tools.nest.run import build
from relflow_tools.nest.spec import load
from relflow_tools.nest.tables.origins import origins

#: The trial has about so many values, within these numbers of records.
_VALUES, _FEWEST_RECORDS, _MOST_RECORDS = 8_000_000, 1_500, 8_000
#: A sample of questions is about at least so many entities.
_FEWEST_ENTITIES = 3_000
#: A list of many fields is tried with fewer items.
_VALUES_A_LIST = 500
#: With fewer answers, what trees make use of is chance.
_MIN_TO_CHOOSE = 300
#: A list's label is summed up by the shares of its commonest values.
_COMMON_LABELS = 6


def try_out(plan: Plan, sources: Sources, memory: Memory) -> bool:
    """Doubts what foretells the answer, and drops what never varies. Says whether it measured each `effect` too."""
    spec = Spec(plan)
    records = _sample(plan, spec, sources, memory)
    answers = _answers(plan, records)
    records, answers = records.filter(pa.array(~np.isnan(answers[0]))), [each[~np.isnan(each)] for each in answers]
    found = _Features(spec, len(records), ranks(answers[0]))
    columns = {name: records[name].combine_chunks() for name in records.column_names}
    features = list(found.of(plan.fields, plan.lists, columns, np.arange(len(records)), ()))
    doubt_foretellers(plan, features, answers)
    features = [each for each in features if not getattr(each.owners[-1], "doubt", None)]
    if len(records) < _MIN_TO_CHOOSE or not features:
        return False
    for each in answers:
        for owner, effect in effects(features, each)[0].items():
            owner.effect = max(owner.effect, effect)
    return True


def _sample(plan: Plan, spec: Spec, sources: Sources, memory: Memory) -> pa.Table:
    question, given = plan.question, copy.deepcopy(spec.as_dict())
    values = len(plan.fields) + _shortened(given["records"], plan.lists, spec)
    every = question.training_records // int(np.clip(_VALUES / max(values, 1), _FEWEST_RECORDS, _MOST_RECORDS)) + 1
    del given["splits"]
    # Whole entities are drawn as far as possible, so that the others' rows need not be sorted.
    entity, asked = question.entity, question.asked
    entities = max(1, min(every, entity.distinct // _FEWEST_ENTITIES)) if asked else every
    drawn = _drawn(entity, entities)
    if asked:
        keys = ", ".join(each.sql for each in question.root.columns if each.is_linked or each is asked)
        early = f" AND {asked.as_number} < {question.training_ends}" if question.training_ends < np.inf else ""
        drawn += f" AND hash({keys}) % {round(every / entities)} = 0{early}"
        given["tables"][given["records"]["table"]]["where"] = drawn
    else:
        given["records"]["where"] = drawn
        given["cutoffs"]["to"] = question.written(question.training_ends)
    loaded, frames = load(given), _frames(plan, spec, drawn)
    with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
        out = Path(folder, "trial.parquet")
        build(loaded, None, origins(loaded, sources.home, frames, sources.dialect), out, memory)
        return pq.read_table(out).sort_by("cutoff")


def _drawn(column: Column, every: int) -> str:
    """SQL that is true of one in `every` of its values."""
    return f"hash({column.sql}) % {every} = 0"


def _frames(plan: Plan, spec: Spec, drawn: str) -> dict[str, Any]:
    """What the trial reads in place of the source: a part of a large table, and what was parsed or copied already."""
    named = {name: spec.source(name) for name in spec.tables}
    tables = list(dict.fromkeys(named.values()))
    needed = needed_rows(plan, tables, drawn)
    if plan.question.asked:  # The spec itself filters the questions, which are also their own earlier answers.
        needed = {table: rows for table, rows in needed.items() if table.view != plan.question.root.view}
    read = {
        table.first_view: table.connection.sql(f"FROM {table.first_view} WHERE {needed.get(table, 'true')}")
        for table in tables
        if table.is_copied or table in needed
    }
    return {name: read[table.first_view] for name, table in named.items() if table.first_view in read}


def _shortened(level: dict[str, Any], lists: list[Listing], spec: Spec) -> float:
    """Cuts the lists of many fields, and gives about how many values they all then have."""
    values = 0.0
    for each in lists:
        own = level["lists"][spec.named[each]]
        width = len(each.fields) + _shortened(own, each.lists, spec)
        own["last"] = _tried_length(each)
        values += width * min(own["last"], 2 * each.rows_a_key if each.table else 8)
    return values


def _tried_length(listing: Listing) -> int:
    return min(listing.last or 1, max(2, _VALUES_A_LIST // max(len(listing.fields), 1)))


def _answers(plan: Plan, records: pa.Table) -> list[Values]:
    """As numbers: a quantity without its outliers, each of the commonest classes, or the length of a list."""
    given = records[plan.question.name].combine_chunks()
    values = as_numbers(given.value_lengths() if pa.types.is_list(given.type) else given)
    known = values[~np.isnan(values)]
    if len(known) < MIN_ANSWERS * 0.6 or len(np.unique(known)) < 2:
        found = f"all {len(known):,} answers" if len(known) >= MIN_ANSWERS else f"only {len(known):,} records have one"
        remedy = "--target and --time" if plan.question.asked else "--predict, or pass another --window"
        raise rf.DataError(
            f"There is nothing to learn {plan.question.name} from: in a sample of the training period, {found}"
            f"{' are the same' * (len(known) >= MIN_ANSWERS)}. Check {remedy}."
        )
    if not is_text(given.type):
        high = np.quantile(known, 0.995)
        return [values.clip(max=high) if high > known.min() else values]
    classes = np.argsort(-np.bincount(known.astype(int)))
    return [np.where(np.isnan(values), np.nan, values == each) for each in classes[: 1 if len(classes) == 2 else 3]]


@dataclass
class _Features:
    spec: Spec
    records: int
    answers: Values

    def of(
        self,
        fields: list[Field],
        lists: list[Listing],
        columns: dict[str, pa.Array],
        rows: np.ndarray,
        above: tuple[Listing, ...],
    ) -> Iterator[Feature]:
        """`rows` has each item's record. Takes out of `fields` and `lists` those that say nothing."""
        labels: list[tuple[int, Values]] = []
        for each in sorted((each for each in fields if not each.doubt), key=lambda each: not each.needed):
            given = columns[self.spec.named[each]]
            values, label = as_numbers(given), is_text(given.type)
            constant = np.isnan(values).mean() > 0.995 or bool((values == values[0]).all())
            if (constant or (label and _is_synonym(values, labels))) and not each.needed:
                fields.remove(each)
            elif constant:
                continue
            elif above:
                yield from (Feature((*above, each), *found) for found in self._summaries(each, values, label, rows))
            else:
                yield Feature((each,), values, label)
        seen: list[bytes] = []
        for listing in list(lists):
            given = columns[self.spec.named[listing]]
            sizes, items = np.diff(given.offsets), given.flatten()
            inner = dict(zip(items.type.names, items.flatten(), strict=True))
            # Two ways to the same rows give one list.
            same = (
                sizes.tobytes()
                + str(listing.table and listing.table.name).encode()
                + as_numbers(items.field(0)).tobytes()
            )
            if not len(items) or same in seen:
                lists.remove(listing)
                continue
            seen.append(same)
            listing.items, limit = len(items) / self.records, _tried_length(listing)
            if limit >= LAST / 2:
                listing.cut = float(np.mean(sizes >= limit))
            elif listing.table:
                listing.cut = float(listing.rows_a_key > LAST / 4)
            owners = rows.repeat(sizes)
            yield Feature((*above, listing), np.bincount(owners, minlength=self.records).astype(np.float64))
            yield from self.of(listing.fields, listing.lists, inner, owners, (*above, listing))

    def _summaries(self, field: Field, values: Values, label: bool, rows: np.ndarray) -> Iterator[tuple[Values, bool]]:
        counts = np.bincount(rows, minlength=self.records)

        def from_end(back: int) -> Values:
            return np.where(counts >= back, values[(counts.cumsum() - back).clip(min=0)], np.nan)

        def total(each: np.ndarray) -> Values:
            return np.bincount(rows, np.nan_to_num(each), self.records).astype(np.float64)

        last = from_end(1)
        # A series that moves slowly foretells itself, but then so does its value before last.
        told = explained(last, self.answers, label=label) if field.reads else 0
        if told >= GIVES_AWAY and explained(from_end(2), self.answers, label=label) < told - 0.2:
            field.reads[0].column.doubt = "its latest value gives the answer away"
        yield last, label
        known = ~np.isnan(values)
        if label:
            common = np.argsort(-np.bincount(values[known].astype(int)))[:_COMMON_LABELS]
            yield from ((total(values == each) / counts.clip(min=1), False) for each in common)
            return
        yield np.where(total(known), total(values) / total(known).clip(min=1), np.nan), False
        yield total(values), False
        if not field.reads:  # Of an age, what counts is how many items are recent.
            yield from ((total(values <= each), False) for each in np.quantile(values[known], [0.1, 0.4]))


def _is_synonym(codes: Values, earlier: list[tuple[int, Values]]) -> bool:
    """Whether a label only renames an `earlier` one, as a product's name does its code. If not, it joins them."""
    codes = np.nan_to_num(codes[:: len(codes) // 20_000 + 1], nan=-1) + 1
    kinds = len(np.unique(codes))
    for count, other in earlier:
        fewest = min(count, kinds)
        if max(count, kinds) <= 1.05 * fewest and len(np.unique(codes * (other.max() + 1) + other)) <= 1.05 * fewest:
            return True
    earlier.append((kinds, codes))
    return False
