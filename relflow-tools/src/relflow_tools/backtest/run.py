"""`backtest` itself: nest once, and then train and score at each cutoff."""

import itertools
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.locations import asking_once, location
from relflow_data.output_kinds import BACKTEST
from relflow_data.outputs import check_writable, replacing
from relflow_tools.backtest.history import History, chosen_targets
from relflow_tools.backtest.page import page
from relflow_tools.backtest.results import Backtest, Fold, shown
from relflow_tools.fit.run import fit
from relflow_tools.nest.memory import Memory
from relflow_tools.nest.run import build
from relflow_tools.nest.spec import load
from relflow_tools.nest.tables.origins import origins
from relflow_tools.rivals import compete

logger = logging.getLogger("relflow")


@asking_once()
def backtest(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    target: str | Sequence[str] = (),
    folds: int = 4,
    keep: Sequence[str] = (),
    seed: int = 0,
    tables: Mapping[str, Any] | None = None,
    dialect: Dialect | None = None,
    memory: str | int | None = None,
    **options: Any,
) -> Backtest:
    """Train at several cutoffs in turn, each on the answers known by then, and score the model and its rivals there.

    Args:
        spec: What `nest` takes. It needs cutoffs and targets, and its splits are not used.
        out: An HTML page to write.
        target: Which of the spec's targets to predict, if it has several.
        folds: How many cutoffs to train at.
        keep: Columns to use although `infer` would leave them out.
        seed: Decides the training and the intervals.
        tables: As for `nest`.
        dialect: How text files are written.
        memory: About how much memory `nest` may use.
        **options: For each `fit`, such as `minutes`, `trees` and `max_epochs`.
    """
    if not isinstance(folds, int) or folds < 1:
        raise rf.SchemaError(f"folds={folds!r} is not a number of cutoffs. Give a whole number from 1 up.")
    for name in sorted(options.keys() & {"validate", "start_from"}):
        raise rf.SchemaError(f"A backtest takes no {name}=, which could bring in the future. Leave it out.")
    given = spec if isinstance(spec, Mapping) else location(spec)
    parsed = load(given, tables or ())
    targets = chosen_targets(parsed, [target] if isinstance(target, str) else target)
    file, allowed = None if isinstance(given, Mapping) else given, Memory.of(memory)
    found = origins(parsed, file.parent if file else Path(), tables or {}, dialect or Dialect())
    if out is not None:
        check_writable(location(out), BACKTEST, given, *(origin.path for origin in found.values()))

    with tempfile.TemporaryDirectory(prefix="relflow-backtest-") as name:
        folder = Path(name)
        # The splits would cut waits short.
        summary = build(parsed.model_copy(update={"splits": None}), file, found, folder / "records.parquet", allowed)
        notes = [f"{note.place}: {note.message}" for note in summary.notes if note.kind != "no_records"]
        history = History(pq.read_table(summary.files[0].path), parsed, targets)
        cutoffs, done, failure = (
            history.cutoffs(folds),
            list[Fold](),
            f"No record has an answer for {' and '.join(targets)}. Check the cutoffs and windows.",
        )
        for cutoff, following in itertools.zip_longest(cutoffs, cutoffs[1:]):
            known, scored = history.known_at(cutoff), history.between(cutoff, following)
            try:
                if not len(known):
                    raise rf.DataError(
                        "No answer was known by then. Let the cutoffs begin earlier, or shorten the window."
                    )
                logger.info(f"At {shown(cutoff)}: training on {len(known):,} records, to score {len(scored):,}.")
                model = fit(known, folder / "model", target=targets, keep=keep, seed=seed, **options)
            except rf.DataError as error:
                # An early cutoff may have too little to learn from, such as only one kind of answer.
                notes.append(failure := f"The cutoff {shown(cutoff)} is left out. {error}")
                continue
            results = compete(model, scored, train=known, seed=seed)
            notes += [f"{address} is not compared. {reason}" for address, reason in results.skipped.items()]
            notes += [f"At {shown(cutoff)}: {note}" for note in results.notes]
            done.append(Fold(cutoff, len(known), len(scored), tuple(results.contests)))
    if not done:
        raise rf.DataError(f"There is no cutoff to test at. {failure}")
    if len(cutoffs) < folds:
        notes.append(f"Only {len(cutoffs)} of the {folds} cutoffs asked for have answers.")
    result = Backtest(tuple(done), tuple(dict.fromkeys(notes)))
    if out is not None:
        with replacing(location(out), BACKTEST) as partial:
            partial.write_text(page(result, file.name if file else None), encoding="utf-8")
    return result
