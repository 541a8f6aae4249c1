"""The report beside rivals, by segment, with thresholds, and in a notebook."""

import dataclasses
import json
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, precision_score, recall_score, roc_auc_score

import relflow as rf
from relflow_data.roles import Roles
from relflow_tools import report
from relflow_tools.report import chances as thresholds
from tests.tools.cli.test_commands import run


def records(count, seed):
    """`oracle` knows a cause that the model does not read."""
    random = np.random.default_rng(seed)
    x, hidden = random.normal(size=(2, count))
    chance = 1 / (1 + np.exp(-2 * x - 3 * hidden))
    columns = {"x": x, "y": random.random(count) < chance, "oracle": chance, "coin": np.full(count, 0.5)}
    table = pa.table(columns | {"shop": ["<b>", None] * (count // 2), "who": 10_000 * seed + np.arange(count) // 3})
    return table.cast(Roles(targets=("y",), keys=("who",)).attached(table.schema))


DATA = records(600, 1)
TRUTH = DATA["y"].to_numpy()


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(d_model=8, x=rf.Number, y=rf.Boolean(mask=True))
    return model.fit(records(1200, 0), None, max_epochs=5, average=None, enable_progress_bar=False)


@pytest.fixture(scope="module")
def beaten(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "r.html"
    return report(model, DATA, path, baseline=["coin", "oracle"], by="shop"), path.read_text(encoding="utf-8")


def chances(model):
    return model.predict(DATA).flatten()["y.probability"].to_numpy()


def test_model_that_loses_to_a_column_is_told_so(beaten):
    found, page = beaten
    [target] = found.figures.targets
    best = target.contest.standings[0]
    assert best.score == pytest.approx(log_loss(TRUTH, DATA["oracle"].to_numpy()), rel=1e-3)
    assert (found.verdict.level, target.outcome, found.verdict.concerns[0].kind) == ("caution", "behind", "behind")
    assert "behind" in found.verdict.headline
    assert "oracle" in found.verdict.headline
    assert f"{best.low:.3f} to {best.high:.3f}, from resampling the entities of who" in page


def test_segments_have_their_own_metrics_and_best_rival(beaten, model):
    segments = beaten[0].figures.targets[0].segments
    assert [each.name for each in segments] == ["<b>", "(null)"]
    for first, segment in enumerate(segments):
        truth, oracle = TRUTH[first::2], DATA["oracle"].to_numpy()[first::2]
        assert segment.metrics["auc"] == pytest.approx(roc_auc_score(truth, chances(model)[first::2]), abs=1e-3)
        assert segment.contest.standings[0].score == pytest.approx(log_loss(truth, oracle), rel=1e-3)
    assert "behind in 2 (<b>; (null))." in beaten[0].verdict.summary[-1]
    assert "<th>&lt;b&gt;</th>" in beaten[1]


def test_thresholds_are_what_acting_on_them_gives(beaten, model):
    rows = beaten[0].figures.targets[0].thresholds
    assert len(rows) > 5
    for row in rows:
        said = chances(model) >= np.float32(row.threshold)
        precision = precision_score(TRUTH, said)
        expected = said.mean(), precision, recall_score(TRUTH, said), precision / TRUTH.mean()
        assert (row.flagged, row.precision, row.recall, row.lift) == pytest.approx(expected)
    assert all(words in beaten[1] for words in ("Precision and recall", 'alt="Lift"', "predict --threshold"))


def test_answers_that_are_all_alike_have_no_thresholds():
    for answer in True, False:
        assert thresholds.table(pa.table({"predicted": [0.2, 0.7], "actual": [answer] * 2})) == []


def test_notebook_gets_the_page_within_one_frame(beaten):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(beaten[0]._repr_html_())
    [(tag, attributes)] = tags
    assert (tag, attributes["srcdoc"], attributes["sandbox"]) == ("iframe", beaten[1], "")
    assert list(dataclasses.asdict(beaten[0])) == ["verdict", "figures"]


def test_judging_on_training_rows_is_never_green(model, tmp_path):
    verdict = report(model, DATA, tmp_path / "r.html", train=pa.concat_tables([records(300, 0), DATA[:60]])).verdict
    [concern] = (each for each in verdict.concerns if each.kind == "overlap")
    assert (verdict.level, concern.text[:3]) == ("caution", "60 ")


def test_beating_rivals_that_learned_the_wrong_answers_is_not_green(model):
    train = records(600, 0).select(["x", "y", "who"])
    flipped = train.set_column(1, "y", [~train["y"].to_numpy()])
    sound, wrong = (report(model, DATA, train=each).verdict for each in (train, flipped))
    assert "weak_rivals" not in [each.kind for each in sound.concerns]
    assert ("ahead of" in wrong.headline, wrong.level, wrong.concerns[0].kind) == (True, "caution", "weak_rivals")


def test_being_level_only_for_lack_of_entities_is_not_green(model):
    few = DATA.set_column(DATA.column_names.index("who"), "who", [np.arange(len(DATA)) % 5])
    verdict = report(model, few, baseline="oracle").verdict
    assert "level with" in verdict.headline
    assert (verdict.level, verdict.concerns[0].kind) == ("caution", "few_entities")


def test_folder_of_records_brings_its_rivals_and_a_file_has_none(model, tmp_path, monkeypatch):
    def judged(*line):
        found = json.loads(run("report", "m", *line, "--out", "r.html", "--json").stdout)
        return found["verdict"], found["figures"]["targets"][0]["contest"]

    monkeypatch.chdir(tmp_path)
    model.save("m")
    (tmp_path / "records").mkdir()
    pq.write_table(records(1200, 0), "records/train.parquet")
    assert judged("records")[1] is None
    pq.write_table(DATA, "records/test.parquet")
    verdict, contest = judged("records")
    assert contest["standings"][0]["rival"] in verdict["headline"]
    assert judged("records/test.parquet", "--train", "records/train.parquet") == (verdict, contest)
    verdict, contest = judged("records/test.parquet")
    assert (verdict["level"], contest, "nothing has been compared" in verdict["headline"]) == ("caution", None, True)
    assert "--train" in verdict["concerns"][0]["text"]
    refused = run("report", "m", "records", "--train", "records/test.parquet", "--out", "r.html", code=2)
    assert "the rows that are judged" in refused.stderr
