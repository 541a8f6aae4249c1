"""What a change of schema does to a shared vocabulary."""

import pytest

import relflow as rf
from tests.runtime.records import differing, fitted, snapshot
from tests.runtime.sharing.baskets import FIELDS, SKU, assert_shared, baskets, knowing, labels_of, met, rows_of

ROWS, NEW = baskets(), baskets(prefix="t")
BOTH = ROWS + NEW


def others(address):
    return [each for each in FIELDS if each != address]


def reloaded(model, folder):
    model.save(folder / "model.relflow")
    return rf.Model.load(folder / "model.relflow")


ADDED = {
    "leaf": ("/", rf.Category(query="ask", **SKU), "/added"),
    "item": ("/orders", rf.Category(query="sku", **SKU), "/orders/added"),
    "list": ("/", rf.Branch(length=4, query="orders", sku=rf.Category(**SKU)), "/added/sku"),
}


@pytest.mark.parametrize(("parent", "field", "address"), ADDED.values(), ids=ADDED)
def test_an_added_field_has_the_labels_and_changes_no_prediction_until_it_is_trained(parent, field, address):
    model = knowing()
    before = model.predict(BOTH)
    assert model.extend(parent, added=field).predict(BOTH) == before
    assert_shared(model, met(ROWS), [*FIELDS, address])
    assert_shared(fitted(model, NEW), met(BOTH), [*FIELDS, address])
    with model.override(address, active=False):
        without = model.predict(BOTH)
    assert model.predict(BOTH) != without


@pytest.mark.parametrize("address", FIELDS)
def test_deleting_a_field_leaves_the_labels_to_the_others_and_nothing_of_its_own(address, tmp_path):
    model = knowing()
    rows = rows_of(model, "/ask")
    assert_shared(model.delete(address), met(ROWS), others(address))
    assert rows_of(model, others(address)[0]).equal(rows)
    assert [name for name in model.state_dict() if f".{address}." in name or name.startswith("shelf")] == []
    assert reloaded(model, tmp_path).predict(BOTH) == model.predict(BOTH)


@pytest.mark.parametrize("address", FIELDS)
def test_resetting_one_field_discards_its_counts_and_keeps_what_is_shared(address):
    model = knowing()
    rows = rows_of(model, "/ask")
    assert_shared(model.reset(address), met(ROWS))
    assert rows_of(model, "/ask").equal(rows)
    assert model.embedder(address).vocabulary.total == 0
    assert_shared(fitted(model, NEW), met(BOTH))


@pytest.mark.parametrize("selector", [FIELDS, "/"], ids=["fields", "root"])
def test_resetting_every_field_discards_the_labels(selector):
    assert_shared(fitted(knowing().reset(selector), NEW), met(NEW))


@pytest.mark.parametrize("saved", [False, True], ids=["in memory", "through a file"])
@pytest.mark.parametrize("address", ["/ask", "/orders/kind", "/next"])
def test_an_inactive_field_returns_to_the_labels_and_rows_that_the_others_learned(address, saved, tmp_path):
    model = knowing()
    before, counts = model.predict(BOTH), dict(model.embedder(address).vocabulary.counts)
    model.update(address, active=False)
    assert reloaded(model, tmp_path).update(address, active=True).predict(BOTH) == before
    for rows in (ROWS, NEW):  # Rows change first, and then labels too.
        model = fitted(reloaded(model, tmp_path) if saved else model, rows)
        learned, labels = rows_of(model, "/owned"), labels_of(model, "/owned")
        assert_shared(model.update(address, active=True), labels)
        assert rows_of(model, "/owned").equal(learned)
        assert model.embedder(address).vocabulary.counts == dict.fromkeys(labels, 0) | counts
        assert reloaded(model, tmp_path).predict(BOTH) == model.predict(BOTH)
        model.update(address, active=False)


OVERRIDES = [
    {"active": False},
    {"mask": True},
    {"vocabulary": None},
    {"vocabulary": "other"},
    {"mask": 0.5, "reset": True},
]


@pytest.mark.parametrize("options", OVERRIDES, ids=str)
def test_an_override_is_undone_and_keeps_what_the_other_fields_learn_in_it(options):
    model = knowing()
    state, before = snapshot(model), model.predict(BOTH)
    with model.override("/ask", **options):
        model.predict(BOTH)
    assert model.predict(BOTH) == before
    assert differing(snapshot(model), state) == []
    with model.override("/ask", **options):
        rows, labels = rows_of(fitted(model, NEW), "/owned"), labels_of(model, "/owned")
    assert_shared(model, labels)
    assert rows_of(model, "/ask").equal(rows)


def test_renaming_a_vocabulary_in_all_its_fields_changes_nothing():
    model = knowing()
    before = model.predict(BOTH)
    assert model.update(FIELDS, vocabulary="product").predict(BOTH) == before
    assert_shared(fitted(model, NEW), met(BOTH))


@pytest.mark.parametrize("name", [None, "other"])
def test_a_field_that_leaves_a_vocabulary_takes_a_copy(name):
    model = knowing()
    rows = rows_of(model, "/ask")
    assert rows_of(model.update("/ask", vocabulary=name), "/ask").equal(rows)
    fitted(model.freeze("/ask"), ROWS)
    assert rows_of(model, "/ask").equal(rows)
    assert not rows_of(model, "/owned").equal(rows)
    assert set(labels_of(fitted(model, NEW), "/ask")) == met(ROWS) | {row["ask"] for row in NEW}


def test_a_trained_field_can_name_a_vocabulary_for_new_fields_to_join():
    model = knowing(own=rf.Category(query="ask"))
    before, rows = model.predict(BOTH), rows_of(model, "/own")
    model.update("/own", vocabulary="own").extend("/", late=rf.Set(query="owned", vocabulary="own"))
    assert model.predict(BOTH) == before
    assert rows_of(model, "/late").equal(rows)


def test_two_fields_with_labels_of_their_own_share_only_once_one_is_reset():
    model = knowing(own=rf.Category(query="ask"))
    state, before = snapshot(model), model.predict(BOTH)
    with pytest.raises(rf.SchemaError, match=r"/own and /ask have each learned labels.*reset=True"):
        model.update("/own", **SKU)
    assert differing(snapshot(model), state) == []
    assert model.predict(BOTH) == before
    assert_shared(model.update("/own", reset=True, **SKU), met(ROWS), [*FIELDS, "/own"])


FREEZINGS = {
    "one frozen": (lambda model: model.freeze("/ask"), False),
    "one thawed": (lambda model: model.freeze("/").unfreeze("/next"), False),
    "another rebuilt": (lambda model: model.freeze("/owned").update("/ask", p_unavailable=0.1), False),
    "frozen and back": (lambda m: m.freeze("/ask").update("/ask", active=False).update("/ask", active=True), False),
    "thawed again": (lambda model: model.freeze("/ask").update("/owned", mask=0.1).unfreeze("/ask"), True),
    "frozen and deleted": (lambda model: model.freeze("/ask").delete("/ask"), True),
    "frozen and inactive": (lambda model: model.update("/ask", active=False).freeze("/ask"), True),
    "left behind": (lambda model: model.freeze("/ask").update("/owned", vocabulary=None), True),
}


@pytest.mark.parametrize(("change", "trains"), FREEZINGS.values(), ids=FREEZINGS)
def test_shared_rows_train_only_while_none_of_their_fields_is_frozen(change, trains):
    model = change(knowing())
    rows = rows_of(model, "/owned")
    assert rows_of(fitted(model, ROWS), "/owned").equal(rows) != trains
