"""The options by which infer ties fields together, and how the report and explain name a number's kind."""

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from relflow_data import nested_paths
from relflow_tools import explain, report
from relflow_tools.explain.kinds import Kind
from relflow_tools.infer import infer, load_schema, related_fields
from relflow_tools.infer.columns import root_of

N = 400


def drawn(labels, seed=0, spell=int):
    """Five labels for each record."""
    return [list(map(spell, each)) for each in np.random.default_rng(seed).integers(1, labels + 1, (N, 5))]


def records(held, **columns):
    yes = np.random.default_rng(9).random(N) < 0.5
    return pa.table({"lines": [[{"sku_id": each} for each in row] for row in held], "y": yes, **columns})


def shared(table, target="y"):
    proposal = infer(table, target)
    rf.Model(proposal.schema).encode(table, "train")
    return [sorted(str(leaf.address) for leaf in leaves) for leaves in proposal.schema.vocabularies.values()]


def sku(number):
    return f"s{number}"


@pytest.mark.parametrize("listed", [False, True], ids=["one label", "a list"])
def test_a_target_shares_the_labels_of_a_list(listed):
    answers = [row[:3] if listed else row[0] for row in drawn(40, 1, sku)]
    table = records(drawn(40, 0, sku), next=answers)
    assert shared(table, "next") == [["/lines/sku_id", "/next"]]
    assert "of its values are labels of /lines/sku_id" in infer(table, "next").reasons["/next"]


def test_a_records_label_is_shared_with_its_list_and_other_labels_are_not():
    asked, shops = ([row[0] for row in drawn(40, 1, spell)] for spell in (sku, "shop {}".format))
    assert shared(records(drawn(40, 0, sku), asked=asked, shop=shops)) == [["/asked", "/lines/sku_id"]]


def test_identifiers_that_a_record_holds_again_are_kept_and_shared():
    held = [[f"d{5 * n + k}" for k in range(5)] for n in range(N)]
    assert shared(records(held, device=[held[n][2] if n % 4 == 0 else f"e{n}" for n in range(N)])) == [
        ["/device", "/lines/sku_id"]
    ]
    strangers = records(held, device=[held[n - 1][2] for n in range(N)], x=np.arange(N) % 7)
    assert "identifier" in infer(strangers, "y").left_out["/device"]


def test_a_records_own_key_in_its_items_stays_out():
    table = records([[f"k{n}"] * 2 for n in range(N)], key=[f"k{n}" for n in range(N)], x=np.arange(N) % 7)
    assert "identifier" in infer(table, "y").left_out["/key"]


@pytest.mark.parametrize(("shops", "skus"), [(3, 4), (15, 15), (15, 300)])
def test_codes_that_count_up_from_one_are_not_shared_by_chance(shops, skus):
    assert shared(records(drawn(skus), shop_id=[row[0] for row in drawn(shops, 1)])) == []


def test_codes_are_shared_if_records_hold_them_again_or_if_they_are_scattered():
    held, both = drawn(15), [["/asked_id", "/lines/sku_id"]]
    assert shared(records(held, asked_id=[row[0] for row in held])) == both
    asked = [row[0] for row in drawn(15, 1, lambda n: int(n) * 977)]
    assert shared(records(drawn(15, 0, lambda n: int(n) * 977), asked_id=asked)) == both


def test_text_and_integers_are_never_shared():
    held = drawn(15)
    assert shared(records(held, asked=[str(row[0]) for row in held])) == []


def test_the_columns_of_a_wide_table_are_only_paired_with_targets_and_lists():
    table = pa.table({f"c{n}": ["a"] for n in range(500)} | {"tags": [["a"]]})
    columns = list(root_of(table).children)
    assert len(list(related_fields.comparable(columns, columns[:1]))) == 500 + 499


def patients(count=N, seed=0):
    """Only the pulse tells the answer."""
    random, rows = np.random.default_rng(seed), []
    for ill in random.random(count) < 0.5:
        values = {"HR": random.normal(70 + 25 * ill, 9), "pH": random.normal(7.4, 0.1), "Na": random.normal(900, 50)}
        items = [{"parameter": name, "value": value, "hour": random.random()} for name, value in values.items()]
        rows.append({"measurements": items, "ill": bool(ill)})
    return rows


def test_a_number_gets_the_label_that_says_what_it_measures_and_the_file_says_the_same(tmp_path):
    proposal = infer(patients(), "ill")
    assert [proposal.schema.requests[f"/measurements/{name}"].by for name in ("value", "hour")] == ["parameter", None]
    (tmp_path / "schema.yaml").write_text(proposal.yaml)
    assert load_schema(tmp_path / "schema.yaml").to_json() == proposal.schema.to_json()


def test_a_price_that_its_product_fixes_has_no_scale_of_its_own():
    lines = [[{"sku": sku(each), "price": each * 1.5} for each in row] for row in drawn(20)]
    assert infer(records(drawn(3), orders=lines), "y").schema.requests["/orders/price"].by is None


def test_a_label_that_only_goes_with_high_or_low_values_names_no_measurement():
    random = np.random.default_rng(0)
    places = random.integers(1, 25, (N, 5))
    outcomes = np.array(["finished", "lapped", "retired"])[(places - 1) // 8]
    results = [
        [{"status": status, "place": place + random.random()} for status, place in zip(*row, strict=True)]
        for row in zip(outcomes.tolist(), places.tolist(), strict=True)
    ]
    assert infer(records(drawn(3), results=results), "y").schema.requests["/results/place"].by is None


def test_a_list_that_never_has_a_second_item_holds_no_measurements():
    places = [[{"state": f"s{n % 20}", "longitude": n % 20 + n / N}] for n in range(N)]
    assert infer(records(drawn(3), place=places), "y").schema.requests["/place/longitude"].by is None


@pytest.fixture(scope="module")
def model():
    items = rf.Branch(length=4, parameter=rf.Category, value=rf.Number(by="parameter"))
    declared = rf.Model.xs(d_model=16, batch_size=32, measurements=items, ill=rf.Boolean(mask=True))
    return declared.fit(patients(), None, max_epochs=5, enable_progress_bar=False)


def test_importance_names_the_label_that_matters(model, tmp_path):
    [target] = report(model, patients(200, 1), tmp_path / "r.html").figures.targets
    parts = {each.address: each.rise for each in target.importance if each.part}
    assert set(parts) == {f"/measurements/value[parameter={name}]" for name in ("HR", "pH", "Na")}
    assert parts.pop("/measurements/value[parameter=HR]") > 5 * max(map(abs, parts.values()))
    assert "value[parameter=HR]" in (tmp_path / "r.html").read_text()


def test_explain_names_the_label_that_moved_the_prediction(model):
    rows = patients(100, 1)
    row = int(np.argmax([each["measurements"][0]["value"] for each in rows]))
    first = next(each for each in explain(model, rows, row).fields if "[" in each.address)
    assert (first.address, first.effect > 0.1) == ("/measurements/value[parameter=HR]", True)
    assert first.value == {"values": 1, "last": [rows[row]["measurements"][0]["value"]]}


def test_values_are_shuffled_only_among_those_of_their_label(model):
    items = [{"parameter": [None, "a", "b"][n % 3], "value": float(n)} for n in range(60)]
    own = nested_paths.as_records(pa.table({"measurements": [items[:7], None, items[7:]]}))
    kind = Kind.of(model, model.schema.leaf("/measurements/value"))
    values = np.asarray(kind.values(kind.redrawn(own, own, 0)))
    assert sorted(values) == list(range(60)) != list(values)
    assert list(values % 3) == [n % 3 for n in range(60)]
