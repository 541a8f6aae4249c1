import math

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from tests.runtime.records import customers, differing, fitted, no_rows, predicted, snapshot, tiny


def deep(length=8, **options):
    branch = rf.Branch(
        length=length, embed=True, sku=rf.Category(mask=True), price=rf.Number(embed=True), late=rf.Boolean(mask=True)
    )
    return tiny(orders=branch, embed=True, **options)


@pytest.fixture(scope="module")
def model():
    return fitted(deep(), customers())


@pytest.mark.parametrize("preset", [rf.Model.xs, rf.Model.sm])
def test_a_row_gets_the_same_answer_alone_and_beside_a_thousand_items(preset):
    branch = rf.Branch(length=1000, sku=rf.Category, price=rf.Number, late=rf.Boolean(mask=True))
    model = preset(d_model=16, embed=True, age=rf.Number, orders=branch, churns=rf.Boolean(mask=True))
    fitted(model, customers(), max_epochs=3)
    row, other = customers(2, 1)

    def answer(output):
        return [
            *output["embedding"],
            output["churns"]["probability"],
            *(o["late"]["probability"] for o in output["orders"]),
        ]

    beside = model.predict([{**other, "orders": (other["orders"] * 1000)[:1000]}, row]).to_pylist()[1]
    assert answer(beside) == pytest.approx(answer(model.predict([row]).to_pylist()[0]), abs=1e-5)


def test_rows_keep_their_order_across_batches(model):
    rows = customers(35, 1)
    assert predicted(model, rows)[::-1] == pytest.approx(predicted(model, rows[::-1]), abs=1e-5)
    assert predicted(model, rows)[33] == pytest.approx(predicted(model, [rows[33]])[0], abs=1e-5)


def test_each_target_and_embedded_node_has_a_column_named_after_it(model):
    schema = model.predict(customers(2)).schema
    assert schema.names == ["orders", "churns", "embedding"]
    assert schema.field("churns").type.names == ["probability", "state", "inferred"]
    item = schema.field("orders").type.value_type
    assert item.names == ["sku", "price", "late", "embedding"]
    assert item["sku"].type.names == ["value", "probability", "topk", "state", "inferred"]
    assert item["price"].type.names == ["embedding"]


def test_embeddings_have_unit_length_and_states_sum_to_one(model):
    row = model.predict(customers(1)).to_pylist()[0]
    vectors = [row["embedding"], row["orders"][0]["embedding"], row["orders"][0]["price"]["embedding"]]
    assert np.shape(vectors) == (3, 16)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert list(row["churns"]["state"]) == [token.name for token in rf.Tokens]
    assert sum(row["churns"]["state"].values()) == pytest.approx(1)
    assert row["churns"]["state"]["valued"] > 0.99


def test_output_nests_item_for_item_with_null_where_overflow_dropped_one():
    lines = rf.Branch(length=2, overflow="head", sku=rf.Category(mask=True))
    model = rf.Model.xs(d_model=16, orders=rf.Branch(length=2, lines=lines))
    line = {"sku": "a"}
    rows = [{"orders": [{"lines": [line] * size} for size in sizes]} for sizes in ([1, 3, 0], [], [2])]
    rows.insert(1, {"orders": None})
    model.encode(rows, "train")
    shapes = [
        orders and [order and [line and line["sku"]["value"] for line in order["lines"]] for order in orders]
        for orders in model.predict(rows)["orders"].to_pylist()
    ]
    assert shapes == [[None, ["a", "a", None], []], None, [], [["a", "a"]]]


def test_a_struct_branch_is_written_as_a_struct():
    model = rf.Model.xs(d_model=16, home=rf.Branch(size=rf.Number, owned=rf.Boolean(mask=True)))
    table = model.predict([{"home": {"size": 1}}, {"home": None}])
    assert len(table) == 2
    assert "home.owned.probability" in table.flatten().flatten().column_names


@pytest.mark.parametrize("orders", [[None, [], [None]], [[], []], [None]], ids=["mixed", "empty", "null"])
def test_rows_without_items_keep_their_place(model, orders):
    table = model.predict([{"age": 1.0, "orders": each} for each in orders])
    assert table.schema == model.predict(customers(1)).schema
    assert [each and len(each) for each in table["orders"].to_pylist()] == [each and len(each) for each in orders]
    assert np.isfinite(table["embedding"].to_pylist()).all()


def test_targets_need_no_column_at_prediction(model):
    rows = customers(5, 1)
    bare = [{"age": row["age"], "orders": [{"price": order["price"]} for order in row["orders"]]} for row in rows]
    assert model.predict(bare) == model.predict(rows)
    with pytest.raises(rf.DataError, match="/churns"):
        model.evaluate(bare)


def test_inferred_says_which_values_the_model_did_not_see():
    model = tiny(churns=rf.Boolean(mask=rf.Mask(query="asked", reconstruct=True)))
    rows = [{**row, "asked": row["id"] == 1} for row in customers(3)]
    assert model.predict(rows).flatten()["churns.inferred"].to_pylist() == [False, True, False]


def test_retained_columns_come_first_and_unchanged(model):
    table = pa.Table.from_pylist(customers(20))
    assert model.predict(table, retain="id").column_names[0] == "id"
    kept = model.predict(table, retain={"actual": "churns", "id": "id"})
    assert (kept["actual"], kept["id"]) == (table["churns"], table["id"])


@pytest.mark.parametrize(
    ("retain", "message"),
    [
        (["churns"], '{"actual": "churns"}'),
        ({"embedding": "id"}, "name of an output"),
        (["Id"], "closest name is 'id'"),
    ],
)
def test_a_retained_name_that_clashes_or_is_missing_is_refused(model, retain, message):
    with pytest.raises(rf.RelflowError, match=message):
        model.predict(customers(2), retain=retain)


def test_retain_none_retains_nothing(model):
    assert model.predict(customers(2), retain=None) == model.predict(customers(2))


@pytest.mark.parametrize("data", [no_rows(), []], ids=["table", "list"])
def test_no_rows_are_predicted_as_an_empty_table_and_cannot_be_evaluated(model, data):
    assert model.predict(data).schema == model.predict(customers(1)).schema
    assert len(model.predict(data, retain=["id"])) == 0
    with pytest.raises(rf.DataError, match="no rows"):
        model.evaluate(data)


def test_an_untrained_model_gives_finite_answers_and_learns_nothing_from_them():
    model = deep()
    before = snapshot(model)
    assert np.isfinite(predicted(model, customers(4))).all()
    assert all(math.isfinite(value) for scores in model.evaluate(customers(4)).values() for value in scores.values())
    assert differing(snapshot(model), before) == []
    assert model.training


def test_a_model_without_an_output_says_how_to_get_one():
    with pytest.raises(rf.SchemaError, match="embed=True"):
        tiny(churns=rf.Boolean).predict(customers(2))


def test_evaluate_scores_every_answered_position_at_every_depth_once(model):
    rows = customers(37, 1)
    rows[0]["churns"] = rows[1]["orders"][0]["late"] = None
    output, scores = model.predict(rows).to_pylist(), model.evaluate(rows)
    pairs = {
        "/churns": [(row["churns"], out["churns"]) for row, out in zip(rows, output, strict=True)],
        "/orders/late": [
            (order["late"], item["late"])
            for row, out in zip(rows, output, strict=True)
            for order, item in zip(row["orders"], out["orders"], strict=True)
        ],
    }
    assert set(scores) == {*pairs, "/orders/sku"}
    for address, answers in pairs.items():
        chances = [
            out["probability"] if truth else 1 - out["probability"] for truth, out in answers if truth is not None
        ]
        assert scores[address]["count"] == len(chances)
        assert scores[address]["log_loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-5)


def test_a_failed_evaluation_leaves_nothing_in_the_next(model):
    rows = customers(40, 1)
    before = model.evaluate(rows)
    with pytest.raises(rf.DataError, match="row 40"):
        model.evaluate([*rows, {**rows[0], "age": math.inf}])
    assert model.evaluate(rows) == before


def test_encode_admits_labels_only_in_training():
    model = rf.Model.xs(d_model=16, name=rf.Category(p_unavailable=0.0), embed=True)
    assert model.encode([{"name": name} for name in "bab"], "train")["/name"].content.tolist() == [0, 1, 0]
    for strata in ("validate", "test", "predict"):
        assert model.encode([{"name": name} for name in "ac"], strata)["/name"].content.tolist() == [1, -1]
    assert dict(rf.Category.counts(model, "/name")) == {"b": 2, "a": 1}
    with pytest.raises(rf.SchemaError, match="'train'"):
        model.encode([{"name": "a"}], "training")


def test_print_shows_the_tree_with_types_masks_and_sizes(model):
    lines = str(model).splitlines()
    assert [line.split(":")[0] for line in lines[1:]] == [
        "├─ age",
        "├─ orders",
        "│  ├─ sku",
        "│  ├─ price",
        "│  └─ late",
        "└─ churns",
    ]
    assert "d_model=16" in lines[0]
    assert "length=8" in lines[2]
    assert all(word in lines[3] for word in ("Category", "mask=", "6 labels"))
    assert f"{sum(each.numel() for each in tiny().parameters()):,} parameters" in str(tiny()).splitlines()[0]
