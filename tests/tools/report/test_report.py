import base64
import json
import re
import warnings
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet
import pytest
import typer
from sklearn.metrics import log_loss
from typer.testing import CliRunner

import relflow as rf
from relflow_tools import explain, report
from relflow_tools.cli import relflow_commands
from relflow_tools.report import importance, page
from relflow_tools.report.figures import Bin, Epoch
from relflow_tools.report.guess import Shift
from relflow_tools.report.verdict import judge
from relflow_tools.rivals.contests import Contest, Standing

LABELS = ["<script>", "$5 or $9", "東京\x07"]
SIZE = "<i>size</i> $x$"


def records(count, seed, shift=0.0):
    random = np.random.default_rng(seed)
    size = random.normal(shift, size=count)
    lines = [
        [{"price": price, "dear": price > 0} for price in random.normal(size=n % 5).tolist()] for n in range(count)
    ]
    return pa.table(
        {
            SIZE: size,
            "shop": random.choice(["a", "b", "c", "new"][: 4 if shift else 3], count),
            "lines": lines,
            "big": size > 0,
            "amount": 100 + 30 * size,
            "kind": np.array(LABELS)[np.digitize(size, [-0.5, 0.5])],
        }
    )


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(
        d_model=16,
        fields={SIZE: rf.Number},
        shop=rf.Category,
        lines=rf.Branch(length=2, price=rf.Number, dear=rf.Boolean(mask=True)),
        big=rf.Boolean(mask=True),
        amount=rf.Number(mask=True),
        kind=rf.Category(mask=True),
    )
    return model.fit(records(1200, 0), max_epochs=12, average=None, enable_progress_bar=False)


@pytest.fixture(scope="module")
def data():
    return records(400, 1, shift=0.5)


@pytest.fixture(scope="module")
def written(model, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    before = model.predict(data)
    found = report(model, data, path)
    assert model.predict(data).equals(before)
    return found, {target.address: target for target in found.figures.targets}, path.read_text(encoding="utf-8")


def test_guess_is_trainings_constant_and_the_shift_from_it_is_named(written, data):
    targets, train = written[1], records(1200, 0)
    for name in "big", "kind":
        shares, known = (np.unique(each[name].to_numpy(), return_counts=True)[1] / len(each) for each in (data, train))
        assert targets[f"/{name}"].baseline["log_loss"] == pytest.approx(-shares @ np.log(known), rel=1e-2)
    errors = data["amount"].to_numpy() - train["amount"].to_numpy().mean()
    assert targets["/amount"].baseline["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-2)
    assert targets["/amount"].shift.change == pytest.approx(errors.mean(), rel=0.05)
    assert (targets["/big"].shift.what, targets["/lines/dear"].shift) == ("base rate", None)


def test_gain_compares_losses_in_the_same_units(written, model, data):
    predicted, amount = model.predict(data).flatten(), data["amount"].to_numpy()
    explained = (
        1 - np.mean((predicted["amount.value"].to_numpy() - amount) ** 2) / written[1]["/amount"].baseline["rmse"] ** 2
    )
    assert written[1]["/amount"].gain == pytest.approx(explained, abs=2e-3)
    expected = log_loss(data["big"].to_numpy(), predicted["big.probability"].to_numpy())
    assert written[1]["/big"].metrics["log_loss"] == pytest.approx(expected, rel=1e-3)


def test_planted_field_is_the_most_important(written):
    for address in "/big", "/amount", "/kind":
        assert written[1][address].importance[0].address == rf.Address(SIZE)
    assert {each.address for each in written[1]["/lines/dear"].importance[:2]} == {"/lines", "/lines/price"}


def test_screening_finds_a_planted_ranking_beyond_the_fields_that_are_measured(tmp_path, monkeypatch):
    random, count, steps = np.random.default_rng(0), 3000, []
    columns = {f"x{n}": random.normal(size=count) for n in range(16)} | {"rare": 1.0 * (random.random(count) < 0.02)}
    answers = {
        "amount": 4 * columns["x15"] + 2 * columns["x7"] + columns["x11"] + 20 * columns["rare"],
        "kind": np.array(LABELS)[np.digitize(columns["x13"], [-0.5, 0.5])],
    }
    table = pa.table(columns | answers)
    fields = dict.fromkeys(columns, rf.Number) | {"amount": rf.Number(mask=True), "kind": rf.Category(mask=True)}
    model = rf.Model.xs(d_model=16, **fields)
    model.fit(table[:2500], None, max_epochs=6, average=None, enable_progress_bar=False)
    complete = importance.shuffles(model, table[2500:], 0, None).targets
    before = model.schema, model.predict(table[:50])
    monkeypatch.setattr(page, "_MANY_FIELDS", 10)
    monkeypatch.setattr(importance, "MOST_FIELDS", 10)
    monkeypatch.setattr(importance, "_MEASURED_FIELDS", 8)
    figures = report(model, table[2500:], tmp_path / "r.html", progress=lambda *step: steps.append(step)).figures
    amount, kind = (target.importance for target in figures.targets)
    first = [each.address for each in amount[:4]]
    assert first == [each.address for each in complete["/amount"][:4]]
    # The flag's own place depends on how many of its few rows were drawn.
    assert [each for each in first if each != "/rare"] == ["/x15", "/x7", "/x11"]
    assert kind[0].address == "/x13"
    for found, whole in (amount[:4], complete["/amount"][:4]), (kind[:1], complete["/kind"][:1]):
        assert [each.rise for each in found] == pytest.approx([each.rise for each in whole], rel=1e-4)
    assert (model.schema, model.predict(table[:50])) == before
    assert (len(amount), figures.screened_fields, figures.untried_fields) == (8, 9, 9)
    assert steps == [(done, len(steps)) for done in range(1, len(steps) + 1)]


def test_explain_counts_its_steps_to_the_end(model, data):
    steps = []
    explain(model, data, 2, target="big", progress=lambda *step: steps.append(step))
    done, totals = zip(*steps, strict=True)
    assert len(done) > 2
    assert (list(done), set(totals)) == (sorted(set(done)), {done[-1]})


def test_only_the_users_own_data_is_warned_of_and_once(model, tmp_path):
    def warned(work, rows):
        with warnings.catch_warnings(record=True, action="always") as found:
            work(rows)
        return [str(each.message).partition(": ")[0] for each in found if each.category is rf.RelflowWarning]

    usual = records(100, 2)
    cents = usual.set_column(0, SIZE, pc.multiply(usual[SIZE], 100))
    for work in (
        lambda rows: report(model, rows, tmp_path / "r.html"),
        lambda rows: explain(model, pyarrow.dataset.dataset(rows), 4, target="big"),
    ):
        assert (warned(work, usual), warned(work, cents)) == ([], [rf.Address(SIZE)])


@pytest.mark.parametrize("line", ["report --out r.html", "explain --row 2 --target big"])
def test_accelerator_moves_the_model_or_is_refused(model, data, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app, (name, *flags), asked, choose = typer.Typer(), line.split(), [], rf.choose_device
    relflow_commands(app)
    model.save("m")
    pyarrow.parquet.write_table(data[:60], "d.parquet")
    monkeypatch.setattr(rf, "choose_device", lambda name: asked.append(name) or choose(name))
    plain, cpu, mps = (
        CliRunner().invoke(app, [name, "m", "d.parquet", *flags, "--json", *more])
        for more in ([], ["--accelerator", "cpu"], ["--accelerator", "mps"])
    )
    assert json.loads(cpu.stdout) == json.loads(plain.stdout)
    assert (asked, mps.exit_code, "Pass --accelerator cpu" in mps.stderr) == (["cpu", "mps"], 2, True)


def test_nested_answers_meet_their_own_predictions(written, model, data):
    pairs = sorted(
        (output["dear"]["probability"], line["dear"])
        for lines, outputs in zip(data["lines"].to_pylist(), model.predict(data)["lines"].to_pylist(), strict=True)
        for line, output in zip(lines, outputs, strict=True)
        if output
    )
    bins = written[1]["/lines/dear"].calibration
    assert sum(each.count for each in bins) == len(pairs)
    assert bins[4].actual == pytest.approx(np.mean([dear for _, dear in pairs[sum(b.count for b in bins[:4]) :]][:56]))


def test_unknown_labels_and_overflow_are_counted(written, data):
    [shop], [lines] = written[0].figures.labels, written[0].figures.overflow
    assert (shop.count, shop.unknown) == (400, data["shop"].to_pylist().count("new"))
    assert (lines.too_long, lines.total, lines.dropped, lines.longest) == (160, 800, 240, 4)
    assert {"unknown_labels", "overflow", "one_field"} <= {each.kind for each in written[0].verdict.concerns}


def test_page_is_self_contained_and_text_stays_text(written):
    page = written[2]
    assert not re.search(r"<script|<link|<i>|https?:|url\(", page)
    assert "&lt;i&gt;size" in page
    pictures = [base64.b64decode(source.split(",")[1]) for source in re.findall(r'src="(.*?)"', page)]
    texts = {text.strip() for picture in pictures for text in ElementTree.fromstring(picture).itertext()}
    assert {"<script>", "$5 or $9", "東京", "Epoch", "Predicted chance", "Actual minus predicted"} <= texts


FELL, SHIFTED = Shift("base rate", -0.046), {"count": 4000, "base_rate": 0.035}


def contest(*intervals):
    standings = tuple(Standing("trees", 0.5, (low + high) / 2, low, high) for low, high in intervals)
    return Contest("/big", "log_loss", False, 0.5, standings, 400)


@pytest.mark.parametrize(
    ("kinds", "level", "target", "history"),
    [
        ([], "good", {}, []),
        ([], "good", {"calibration": [Bin(0.5, 0.4, 20)]}, [Epoch(0.7, None)]),
        ([], "good", {"contest": contest((-0.1, 0.1))}, []),
        (["behind"], "caution", {"contest": contest((-0.2, -0.1))}, []),
        (["behind"], "caution", {"contest": contest((-0.5, 0.1), (-0.2, -0.1))}, []),
        ([], "good", {"metrics": {"count": 400, "log_loss": 0.25}, "baseline": {"log_loss": 0.24}}, []),
        (["weak_rivals"], "caution", {"metrics": {"count": 400, "log_loss": 0.25}, "baseline": {"log_loss": 0.2}}, []),
        (["no_rival"], "caution", {"contest": None}, []),
        (["no_rival"], "caution", {"contest": None, "uncontested": "it is in a list"}, []),
        (["baseline"], "poor", {"gain": 0.001}, []),
        (["shift"], "caution", {"gain": 0.001, "shift": FELL, "metrics": SHIFTED | {"auc": 0.64}}, []),
        (["shift", "baseline"], "poor", {"gain": 0.001, "shift": FELL, "metrics": SHIFTED | {"auc": 0.52}}, []),
        ([], "good", {}, [Epoch(0.7, 1.7), Epoch(0.5, 1.5)]),
        (["few_rows"], "caution", {"metrics": {"count": 30}}, []),
        (["calibration"], "caution", {"calibration": [Bin(0.5, 0.4, 2000)]}, []),
        (["overfitting"], "caution", {}, [Epoch(0.7, 0.7), Epoch(0.2, 0.6)]),
    ],
)
def test_verdict_follows_the_figures(written, kinds, level, target, history):
    sound = replace(written[1]["/big"], gain=0.3, calibration=[], importance=[], contest=contest((0.1, 0.2)))
    sound = replace(sound, shift=None)
    verdict = judge(
        replace(written[0].figures, targets=[replace(sound, **target)], history=history, labels=[], overflow=[])
    )
    assert (verdict.level, [each.kind for each in verdict.concerns]) == (level, kinds)


def test_output_of_steps_is_what_gets_shuffled(tmp_path):
    def doubled(table):
        return table.append_column("twice", pc.multiply(table["x"], 2))

    x = np.random.default_rng(0).normal(size=600)
    table = pa.table({"x": x, "y": x > 0})
    model = rf.Model.xs(d_model=16, twice=rf.Number, y=rf.Boolean(mask=True))
    model.fit(table, None, preprocess=doubled, max_epochs=6, average=None, enable_progress_bar=False)
    figures = report(model, table, tmp_path / "r.html", preprocess=doubled, rows=300).figures
    [field] = figures.targets[0].importance
    assert (figures.rows, figures.all_rows, field.address) == (300, 600, "/twice")
    assert field.rise > 0.1
    with pytest.raises(rf.SchemaError, match="doubled"):
        report(model, table, tmp_path / "r.html")


def test_command_judges_an_untrained_model_poor(tmp_path):
    random, app = np.random.default_rng(0), typer.Typer()
    relflow_commands(app)
    table = pa.table({"x": random.normal(size=300), "y": random.normal(size=300)})
    files = {name: str(tmp_path / name) for name in ("m", "d.csv", "bare.csv", "r.html")}
    rf.Model.xs(x=rf.Number, y=rf.Number(mask=True)).save(files["m"])
    pyarrow.csv.write_csv(table, files["d.csv"])
    pyarrow.csv.write_csv(table.select(["x"]), files["bare.csv"])
    refused = CliRunner().invoke(app, ["report", files["m"], files["bare.csv"], "--out", files["r.html"]])
    assert refused.exit_code == 3
    assert not (tmp_path / "r.html").exists()
    result = CliRunner().invoke(app, ["report", files["m"], files["d.csv"], "--out", files["r.html"], "--json"])
    assert json.loads(result.stdout)["verdict"]["level"] == "poor"
