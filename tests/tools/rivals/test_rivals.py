"""A model beside its rivals, from end to end."""

import datetime
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

import relflow as rf
from relflow_data.roles import Roles
from relflow_tools import rivals
from relflow_tools.rivals import learners, memory, training_rows

ROLES = Roles(targets=("churned", "later"), keys=("who",), cutoff="at")


def shoppers(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=count)
    bought = [[f"p{each}" for each in random.choice(30, 4, replace=False)] for _ in range(count)]
    return pa.table(
        {
            "x": x,
            "orders": [[{"sku": sku, "days_ago": 9.0 - at} for at, sku in enumerate(row)] for row in bought],
            "churned": random.random(count) < 1 / (1 + np.exp(-3 * x)),
            "spend": 10 * x + random.normal(size=count),
            "tier": [f"t{each}" for each in random.integers(6, size=count)],
            "basket": [[*row[2:], f"p{random.integers(30)}"] for row in bought],
            "left": np.where(x + random.normal(size=count) > 0, "Yes", "No"),
        }
    )


TRAIN, TEST = shoppers(300, 0), shoppers(120, 1)


def fitted(**fields):
    model = rf.Model.xs(x=rf.Number(), **fields)
    model.fit(TRAIN, validate=None, max_epochs=1)
    return model


@pytest.fixture(scope="module")
def model():
    return fitted(
        orders=rf.Branch(length=4, sku=rf.Category(), days_ago=rf.Number()),
        churned=rf.Boolean(mask=True),
        spend=rf.Number(mask=True),
        tier=rf.Category(mask=True, topk=2),
        basket=rf.Set(mask=True, topk=5),
        left=rf.Category(mask=True, positive=True),
    )


@pytest.fixture(scope="module")
def churn():
    return fitted(churned=rf.Boolean(mask=True))


@pytest.fixture(scope="module")
def results(model):
    return rivals.compete(model, TEST, train=TRAIN)


@pytest.fixture
def lessons(monkeypatch):
    """What the trees are given."""
    seen, real = [], learners.trees

    def spy(features, lesson, seed):
        seen.append((features.matrix, lesson))
        return real(features, lesson, seed)

    monkeypatch.setattr(learners, "trees", spy)
    return seen


def put(table, **columns):
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def scores_of(results, address):
    return {each.rival: each.score for c in results.contests if c.address == address for each in c.standings}


def records(count, seed, months):
    """`x` is far above its usual size in the last month, so that the trees' rows show which month they are from."""
    table, rows = shoppers(count, seed).select(["x", "churned"]), np.arange(count)
    month = np.asarray(months)[rows % len(months)]
    table = put(
        table,
        x=table["x"].to_numpy() + 100 * month,
        who=rows // len(months),
        at=[datetime.date(2020, each, 1) for each in month],
    )
    return table.replace_schema_metadata(ROLES.attached(table.schema).metadata)


def test_model_scores_are_those_of_evaluate(model, results):
    metrics = model.evaluate(TEST)
    assert [each.metric for each in results.contests] == ["log_loss", "rmse", "log_loss", "ndcg_at_5", "log_loss"]
    for each in results.contests:
        assert each.score == pytest.approx(metrics[each.address][each.metric], rel=1e-4)
    assert model.schema.leaf("/tier").topk == 2


def test_rivals_learn_what_is_there_and_no_more(results):
    assert scores_of(results, "/churned")["boosted trees"] < 0.55
    assert scores_of(results, "/spend")["boosted trees"] < 4
    assert min(scores_of(results, "/tier").values()) > 0.95 * math.log(6)
    lists = scores_of(results, "/basket")
    assert lists["boosted trees"] > lists["buy it again"] > 2 * lists["popularity"]
    assert results.inputs == ("x", "orders/sku", "orders/days_ago")


def test_best_rival_stands_first(results):
    for contest in results.contests:
        scores = [each.score for each in contest.standings]
        assert scores == sorted(scores, reverse=contest.higher_is_better)
    assert results.contests[1].standings[0].outcome == "behind"


def test_segment_is_scored_as_its_rows_alone_are(model, results):
    inside = TEST["x"].to_numpy() > 0
    metrics, found = model.evaluate(TEST.filter(inside)), results.within(inside)
    assert [each.answers for each in found] == [inside.sum()] * 5
    assert [each.score for each in found] == pytest.approx([metrics[e.address][e.metric] for e in found], rel=1e-4)
    assert results.within(np.zeros(len(TEST), bool)) == []
    with pytest.raises(rf.DataError, match="each of 120 rows"):
        results.within(inside[1:])


def test_without_a_rival_nothing_is_compared(churn):
    found = rivals.compete(churn, TEST)
    assert found.contests == []
    assert "--train" in found.skipped["/churned"]


def test_null_answers_are_left_out_on_both_sides(churn):
    answers = [None if row % 3 == 0 else each for row, each in enumerate(TEST["churned"].to_pylist())]
    own = [None if each is None else 0.3 for each in answers]
    train = put(TRAIN, churned=[None] * 50 + TRAIN["churned"].to_pylist()[50:])
    found = rivals.compete(churn, put(TEST, churned=answers, own=own), train=train, baseline=["own"])
    known = [each for each in answers if each is not None]
    assert found.contests[0].answers == 80
    assert scores_of(found, "/churned")["own"] == pytest.approx(log_loss(known, [0.3] * 80))


def test_labels_that_nothing_can_name_are_left_out(model):
    data = put(TEST, tier=["new"] * 20 + TEST["tier"].to_pylist()[20:]).drop_columns(["basket", "spend", "left"])
    found = rivals.compete(model, data, train=TRAIN)
    assert found.contests[1].answers == 100
    assert found.contests[1].score == pytest.approx(model.evaluate(TEST[20:])["/tier"]["log_loss"], rel=1e-4)
    assert "no column 'spend'" in found.skipped["/spend"]


def test_planted_target_key_cutoff_and_baseline_never_reach_a_rival(churn, lessons):
    def planted(table, telling):
        """Each barred column tells the answer, or does not."""
        clue = table["churned"].to_numpy().astype(int) if telling else np.zeros(len(table), int)
        return put(
            table.select(["x", "churned"]),
            later=clue * 7.0,
            who=2 * np.arange(len(table)) + clue + 1000 * len(table),
            at=clue,
            own=clue * 0.5 + 0.2,
            visits=[[{"n": row % 3, "outcome": each}] for row, each in enumerate(clue)],
        )

    churn.provenance["roles"] = ROLES.model_copy(update={"targets": ("later", "visits/outcome")}).model_dump()
    try:
        for telling in (True, False):
            found = rivals.compete(churn, planted(TEST, telling), train=planted(TRAIN, telling), baseline=["own"])
            assert found.inputs == ("x",)
    finally:
        del churn.provenance["roles"]
    # The keys decide which rows are held out, and so the rows' order.
    np.testing.assert_array_equal(*(matrix[:, np.argsort(matrix[0])] for matrix, _ in lessons))
    assert found.left_out.keys() == {"churned", "later", "who", "at", "own", "visits"}
    assert found.contests[0].resampled == ("who",)


def test_judged_answers_change_no_prediction(churn, monkeypatch):
    predicted, real = [], learners.trees
    monkeypatch.setattr(learners, "trees", lambda *given: predicted.append(real(*given)) or predicted[-1])
    for answers in (TEST["churned"].to_numpy(), ~TEST["churned"].to_numpy()):
        rivals.compete(churn, put(TEST, churned=answers), train=TRAIN)
    np.testing.assert_array_equal(*predicted)


def test_rivals_read_the_models_columns_and_no_others():
    model = fitted(orders=rf.Branch(length=4, sku=rf.Category()), tier=rf.Category(), churned=rf.Boolean(mask=True))
    found = rivals.compete(model, TEST, train=TRAIN)
    assert found.inputs == ("x", "tier", "orders/sku")
    assert found.left_out["orders/days_ago"] == found.left_out["spend"] == "the model does not read it"
    assert "lack tier" in rivals.compete(model, TEST, train=TRAIN.drop_columns("tier")).skipped["/churned"]


def test_field_masked_only_in_training_is_an_input_and_a_target_in_a_list_is_skipped():
    model = fitted(
        spend=rf.Number(mask=rf.Mask(rate=0.2, reconstruct=True)),
        orders=rf.Branch(length=4, sku=rf.Category(mask=True), days_ago=rf.Number()),
        churned=rf.Boolean(mask=True),
    )
    names = ["x", "spend", "orders", "churned"]
    data = put(TEST.select(names), own=[0.5] * len(TEST))
    found = rivals.compete(model, data, train=TRAIN.select(names), baseline=["own"])
    assert found.inputs == ("x", "spend", "orders/days_ago")
    assert "inside a list" in found.skipped["/orders/sku"]
    assert "not hidden" in found.skipped["/spend"]
    assert scores_of(found, "/churned")["own"] == pytest.approx(math.log(2))


def months_of(lesson):
    matrix, rows = lesson
    return [set(np.round(matrix[0, each] / 100).astype(int).tolist()) for each in (rows.train, rows.validate)]


def test_trees_stop_on_the_validation_split_unless_it_is_judged(churn, lessons, tmp_path):
    splits = {"train": records(400, 0, [1, 2, 3, 4]), "validate": records(60, 1, [5]), "test": records(60, 2, [6])}
    for name, table in splits.items():
        pq.write_table(table, tmp_path / f"{name}.parquet")
    rivals.compete(churn, splits["test"], train=tmp_path)
    rivals.compete(churn, splits["validate"], train=tmp_path)
    assert [months_of(each) for each in lessons] == [[{1, 2, 3, 4}, {5}], [{1, 2, 3}, {4}]]


def test_entity_is_held_out_whole(churn):
    table = records(200, 0, [1, 2])
    rows = training_rows.training_rows(churn, table, records(5, 1, [9]), ROLES, None)
    train, held = rows.train, rows.validate
    assert len(held) == 20
    assert not set(held["who"].to_pylist()) & set(train["who"].to_pylist())


@pytest.mark.parametrize("rows", [TRAIN, records(300, 0, [1, 2, 3])], ids=["by values", "by keys"])
def test_judged_rows_are_taken_out_of_training(churn, rows):
    found = rivals.compete(churn, rows[:90], train=rows)
    assert "90 of the judged rows are training rows" in found.notes[0]
    assert found.training_rows == 210
    with pytest.raises(rf.DataError, match="training rows are the rows to judge by"):
        rivals.compete(churn, rows, train=rows)


def test_rivals_get_every_row_or_there_is_no_verdict(churn, monkeypatch):
    assert rivals.compete(churn, TEST, train=ds.dataset(TRAIN)).training_rows == 300
    monkeypatch.setattr(memory, "available", lambda: 1000)
    found = rivals.compete(churn, TEST, train=ds.dataset(TRAIN))
    assert (found.contests, "memory" in found.skipped["/churned"]) == ([], True)


def test_csv_file_teaches_as_its_table_does(churn, tmp_path):
    table, steps = TRAIN.select(["x", "tier", "churned"]), []
    pyarrow.csv.write_csv(table, tmp_path / "train.csv")
    found = rivals.compete(churn, TEST, train=tmp_path / "train.csv", progress=lambda *step: steps.append(step))
    assert found.contests == rivals.compete(churn, TEST, train=table).contests
    assert steps == [(1, 3), (2, 3), (3, 3)]


def test_answers_follow_steps_that_drop_and_sort_rows(churn):
    def positive(table):
        return table.filter(table["x"].to_numpy() > 0).sort_by("x")

    data = put(TEST, own=np.linspace(0.1, 0.9, len(TEST)))
    found = rivals.compete(churn, data, train=TRAIN, baseline=["own"], preprocess=[positive])
    plain = rivals.compete(churn, positive(data), baseline=["own"])
    assert found.contests[0].score == pytest.approx(plain.contests[0].score, rel=1e-5)
    assert scores_of(found, "/churned")["own"] == pytest.approx(scores_of(plain, "/churned")["own"])
    assert found.within(TEST["x"].to_numpy() <= 0) == []


def test_steps_that_lose_track_of_rows_are_refused(churn):
    def narrow(table):
        return table.select(["x", "churned"])

    data = put(TEST, own=np.linspace(0.1, 0.9, len(TEST)))
    found = rivals.compete(churn, data, baseline=["own"], preprocess=[narrow])
    assert found.contests == rivals.compete(churn, data, baseline=["own"]).contests
    with pytest.raises(rf.DataError, match="cannot be paired"):
        rivals.compete(churn, data, baseline=["own"], preprocess=[narrow, lambda table: table.sort_by("x")])


def test_numbers_that_the_model_reads_as_labels_are_labels():
    def table(rows):
        codes = [[int(each["sku"][1:]) for each in row] for row in rows["orders"].to_pylist()]
        return pa.table({"codes": codes, "y": np.round(rows["x"].to_numpy() / 2)})

    model = rf.Model.xs(codes=rf.Set(), y=rf.Category(mask=True, topk=1))
    model.fit(table(TRAIN), validate=None, max_epochs=1)
    found = rivals.compete(model, table(TEST), train=table(TRAIN))
    assert "label counts" in scores_of(found, "/y")
    assert found.contests[0].score == pytest.approx(model.evaluate(table(TEST))["/y"]["log_loss"], rel=1e-4)


def test_training_answers_of_another_kind_are_refused(model):
    with pytest.raises(rf.DataError, match=r"/basket: the training rows' answers .* not lists"):
        rivals.compete(model, TEST.select(["x", "orders", "basket"]), train=put(TRAIN, basket=TRAIN["tier"]))


def test_models_own_predictions_are_level_with_it_as_values_or_as_text(model):
    predicted = model.predict(TEST).to_pydict()
    ranked = [[each["value"] for each in row["members"]] for row in predicted["basket"]]
    own = {
        "churned": [row["probability"] for row in predicted["churned"]],
        "spend": [row["value"] for row in predicted["spend"]],
        "left": [row["positive_probability"] for row in predicted["left"]],
        "basket": ranked,
    }
    columns = {f"own_{name}": each for name, each in own.items()}
    columns |= {f"text_{name}": [json.dumps(row) for row in each] for name, each in own.items()}
    found = rivals.compete(model, put(TEST, **columns), baseline=[f"{each.split('_')[1]}={each}" for each in columns])
    standings = [each for contest in found.contests for each in contest.standings]
    assert [each.lead for each in standings] == pytest.approx([0] * 8, abs=1e-6)
    assert {each.outcome for each in standings} == {"level"}


@pytest.mark.parametrize(
    ("target", "labels"), [("churned", (True, False)), ("churned", ("Yes", "no")), ("left", ("Yes", "No"))]
)
def test_label_counts_for_as_much_as_it_is_right(model, target, labels):
    yes = np.isin(TEST[target].cast(pa.string()).to_pylist(), ["true", "Yes"])
    said = yes ^ (np.arange(len(yes)) % 5 == 0)
    found = rivals.compete(model, put(TEST, own=np.where(said, *labels)), baseline=[f"{target}=own"])
    chances = [np.delete(yes, row)[np.delete(said, row) == said[row]].mean() for row in range(len(yes))]
    assert scores_of(found, f"/{target}")["own"] == pytest.approx(log_loss(yes, chances), rel=2e-3)
    assert "holds labels" in found.notes[0]


@pytest.mark.parametrize(
    ("target", "values", "message"),
    [
        ("churned", [0.5, None], "row 1 .* has no prediction"),
        ("churned", ["0.5", " "], "row 1 .* has no prediction"),
        ("churned", [0.5, 73.0], "row 1 .* has 73.0, but a chance is from 0 to 1"),
        ("churned", ["0.5", "50%"], "row 1 .* has '50%', which is not a number"),
        ("spend", [1.0, math.inf], "not finite"),
        ("spend", [[1.0], [2.0]], "one prediction for each row"),
        ("tier", [0.2, 0.4], "none of the target's labels"),
        ("basket", ["p1", "p2"], "row 0 .* is no list"),
        ("basket", ['["p1"]', '["p1"], ["p2"]'], "not a list of labels"),
        ("basket", [["P1"], ["P2"]], "none of the target's labels"),
    ],
)
def test_faulty_baseline_is_refused_with_its_place(model, target, values, message):
    data = put(TEST[:2].select(["x", "orders", target]), own=values)
    with pytest.raises(rf.DataError, match=f"--baseline own: .*{message}"):
        rivals.compete(model, data, baseline=[f"{target}=own"])


@pytest.mark.parametrize(
    ("given", "message"), [("nope", "no column 'nope'"), ("x", "several targets"), ("spend=spend", "holds answers")]
)
def test_baseline_must_name_a_column_and_its_target(model, given, message):
    with pytest.raises(rf.RelflowError, match=message):
        rivals.compete(model, TEST, baseline=[given])
