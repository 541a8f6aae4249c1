"""A holdout that is told nothing keeps entities and copies together, and every class in training."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow.arrow.hashing import hashes


def sides(fields, data, holdout=0.1, **options):
    """The numbers of the training rows and of the validation rows."""
    module = rf.ArrowDataModule(rf.Model.xs(d_model=8, **fields), data, holdout, **options)
    splits = module.train_dataloader().split, module.val_dataloader().split
    return [np.concatenate([rows.numbers for rows in split.dealt(4096)]) for split in splits]


def shared(column, train, validate):
    return set(column.take(train).to_pylist()) & set(column.take(validate).to_pylist())


def visits(people=150, each=6):
    random = np.random.default_rng(0)
    who = random.permutation(np.arange(people).repeat(each))
    own = {
        "age": random.integers(18, 40, people),
        "zip": random.integers(0, 25, people),
        "y": random.random(people) < 0.5,
    }
    columns = {name: values[who] for name, values in own.items()}
    return pa.table({"k": [f"p{n}" for n in who], "amount": random.normal(size=len(who)), **columns})


VISIT = {"age": rf.Number, "zip": rf.Category, "amount": rf.Number, "y": rf.Boolean(mask=True)}


@pytest.mark.parametrize("form", ["table", "dicts", "frame", "reader", "file", "stream", "input"])
def test_an_entity_is_told_from_its_values(tmp_path, form):
    table = visits()
    pq.write_table(table, path := tmp_path / "visits.parquet")
    dicts = [{**row, "odd": [1, "a"]} for row in table.to_pylist()]
    forms = {"dicts": dicts, "frame": table.to_pandas(), "reader": table.to_reader(), "file": path, "stream": path}
    fields = VISIT | ({"k": rf.Category} if form == "input" else {})
    train, validate = sides(fields, forms.get(form, table), buffer_mb=0.005 if form == "stream" else 1)
    assert (len(train), len(validate), shared(table["k"], train, validate)) == (810, 90, set())


def test_single_rows_can_be_asked_for():
    assert shared(visits()["k"], *sides(VISIT, visits(), rf.Holdout(together=False)))


@pytest.mark.parametrize("labels", [5, 40, 200])
def test_a_category_is_no_entity_though_it_decides_the_answer_and_has_a_name(labels):
    shop = np.random.default_rng(0).integers(0, labels, 2000)
    table = pa.table({"shop": shop, "name": shop.astype(str), "y": shop % 2 == 0}).sort_by("y")
    fields = {"shop": rf.Category, "y": rf.Boolean(mask=True)}
    assert np.array_equal(sides(fields, table)[1], sides(fields, table, rf.Holdout(together=False))[1])


def test_copies_of_a_row_stay_together():
    random = np.random.default_rng(0)
    rows = [{"n": n, "items": random.normal(size=3).tolist(), "y": n % 5 == 0} for n in range(200)]
    table = pa.Table.from_pylist(rows + [row for row in rows if row["y"]] * 3)
    fields = {"items": rf.Branch(length=3, x=rf.Number(query=())), "y": rf.Boolean(mask=True)}
    assert not shared(table["n"], *sides(fields, table.drop_columns("n")))


LABELS = ["a", "b"] * 40 + [f"rare{n}" for n in range(40)]
TARGETS = {
    "label": (rf.Category(mask=True), LABELS),
    "set": (rf.Set(mask=True), [["a", each] for each in LABELS]),
    "in a list": (rf.Branch(length=2, k=rf.Category(mask=True)), [[{"k": "a"}, {"k": each}] for each in LABELS]),
    "json": (rf.Category(mask=True), pa.array([f'"{each}"' for each in LABELS]).cast(pa.json_())),
    "decimal": (rf.Category(mask=True), pa.array([*"01" * 40, *map(str, range(2, 42))]).cast(pa.decimal32(4, 0))),
}


@pytest.mark.parametrize("holdout", [0.3, rf.Holdout(by="x", fraction=0.3)])
@pytest.mark.parametrize("kind", TARGETS)
def test_every_class_stays_in_training(kind, holdout):
    field, values = TARGETS[kind]
    train, validate = sides({"x": rf.Number, "y": field}, pa.table({"x": range(120), "y": values}), holdout)
    assert {LABELS[row] for row in train} == set(LABELS)
    assert len(validate) >= 18


def test_classes_that_a_step_makes_stay_in_training():
    def labelled(table):
        return table.append_column("y", pa.array(LABELS).take(table["x"]))

    train, _ = sides({"x": rf.Number, "y": rf.Category(mask=True)}, pa.table({"x": range(120)}), preprocess=labelled)
    assert {LABELS[row] for row in train} == set(LABELS)


def test_a_class_that_comes_only_in_the_latest_rows_stays_in_training():
    table = pa.table({"day": range(100), "y": [day == 97 for day in range(100)]})
    _, validate = sides({"day": rf.Number, "y": rf.Boolean(mask=True)}, table, rf.Holdout(time="day"))
    assert validate.tolist() == [90, 91, 92, 93, 94, 95, 96, 98, 99]


def test_nothing_is_held_out_if_each_row_has_its_own_class():
    model = rf.Model.xs(x=rf.Number, y=rf.Category(mask=True))
    assert not rf.ArrowDataModule(model, pa.table({"x": range(5), "y": [*"abcde"]}), 0.2).val_dataloader()


def test_hashes_are_equal_where_values_are():
    values = [[{"a": 1, "b": "x"}], [{"a": 1, "b": "y"}], [], None, [{"a": None, "b": "x"}], [{"a": 1, "b": "x"}] * 2]
    found = hashes(pa.array(values * 2)[1:]).tolist()
    assert len(set(found)) == len(values)
    assert found[5:] == hashes(pa.array(values)).tolist()
