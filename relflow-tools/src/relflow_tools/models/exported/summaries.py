"""What the values that an exported model reads look like: their summaries, and how many are unknown labels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths
from relflow_data.writer import jsonable
from relflow_tools.models.exported.outline import Outline
from relflow_tools.models.load import as_relflow_errors

if TYPE_CHECKING:
    from relflow_scoring import Scorer


def summaries(scorer: "Scorer", outline: Outline, table: pa.Table) -> dict[str, rf.Summary]:
    """As `Model.summarize`, for rows that the model has taken."""
    lists = {branch.address for branch in outline.root.walk() if branch.length}
    shown = _shown(scorer, table)
    found = {at: rf.Summary.of(values, len(table), lengths=at in lists) for at, values in shown.items()}
    for at, training in scorer._model.summary.items():
        if at in shown and training.vocabulary is not None:
            found[at] = replace(found[at], unknown=rf.Summary.unknown_share(shown[at], training.vocabulary))
    return found


def unknown_labels(scorer: "Scorer", outline: Outline, table: pa.Table) -> Iterator[tuple[str, int, int, bool]]:
    """For each field of labels: its address, its values, the unknown ones, and whether its vocabulary is shared."""
    shown = _shown(scorer, table)
    for leaf in (each for each in outline.leaves if each.address in shown):
        for reading in (each for each in leaf.inputs if each["kind"] in ("labels", "label_sets")):
            vocabulary = scorer.manifest["vocabularies"][reading["vocabulary"]]
            known = set(vocabulary["labels"])
            given = jsonable(
                nested_paths.values_at(shown[leaf.address], tuple(reading.get("member") or ())).to_pylist()
            )
            sets = [each if isinstance(each, list) else [each] for each in given if each is not None]
            unknown = sum(any(label is not None and label not in known for label in each) for each in sets)
            yield leaf.address, len(sets), unknown, bool(vocabulary.get("shared"))


def _shown(scorer: "Scorer", table: pa.Table) -> dict[str, pa.Array]:
    with as_relflow_errors():
        return scorer._shown(table) if table.num_columns else {}
