"""A direct path and a pool by kind come and go with the fields that they serve."""

import pytest

import relflow as rf
from tests.core.masking.models import awake, close
from tests.runtime.records import differing, fitted, snapshot
from tests.runtime.stays import knowing, stays

ROWS = stays()


def dies(model):
    return model.predict(ROWS)["dies"].to_pylist()


def with_days():
    """A second target, whose masked input adds nothing to its record."""
    model = knowing(days=rf.Number(mask=True))
    model.network.leaves["/days"].gate.data.zero_()
    return model


def tensors(model, part):
    return {key: tensor for key, tensor in snapshot(model).items() if part in key}


@pytest.mark.parametrize(
    ("branch", "field"),
    [
        ("/", rf.Number(query="days", mask=True)),
        ("/readings", rf.Category(query="drug")),
        ("/readings", rf.Number(query="value", by="drug")),
    ],
    ids=["target", "label", "measurement"],
)
def test_a_new_field_changes_no_prediction_until_its_paths_are_trained(branch, field):
    model = knowing()
    before, known = dies(model), snapshot(model)
    assert dies(model.extend(branch, new=field)) == close(before)
    fresh = [key for key in snapshot(model).keys() - known if key.endswith(("/new.weight", "/dies.weight"))]
    fresh += [key for key in snapshot(model).keys() - known if ".kinds." in key]
    state = snapshot(fitted(model, ROWS))
    assert fresh
    assert all(state[key].any() for key in fresh)


@pytest.mark.parametrize("inactive", [False, True])
def test_a_deleted_target_leaves_no_weights(inactive):
    model = with_days().update("/readings/drug", active=not inactive)
    before = dies(model)
    assert tensors(model.delete("/days"), "/days") == {}
    assert dies(model) == close(before)
    model.extend("/", days=rf.Number(mask=True)).update("/readings/drug", active=True)
    assert not any(each.any() for each in tensors(model, "counts./days").values())


def test_a_reset_target_forgets_its_paths_and_the_others_keep_theirs():
    model = with_days()
    before = dies(model)
    assert not any(each.any() for each in tensors(model.reset("/days"), "counts./days").values())
    assert dies(model) == close(before)


def test_a_deleted_measurement_takes_its_pool_with_it():
    model = knowing().delete("/readings/value")
    before = dies(model)
    assert tensors(model, ".kinds.") == {}
    assert dies(model.extend("/readings", value=rf.Number(by="kind"))) == close(before)


@pytest.mark.parametrize(
    ("address", "options"),
    [
        ("/days", {"active": False}),
        ("/days", {"mask": ()}),
        ("/days", {"weight": 2.0, "reset": True}),
        ("/readings", {"length": 3, "reset": True}),
        ("/readings/drug", {"active": False}),
        ("/readings/drug", {"topk": 2, "reset": True}),
        ("/readings/kind", {"mask": True}),
        ("/readings/value", {"active": False}),
        ("/readings/value", {"by": None, "reset": True}),
        ("/readings/value", {"by": "drug", "reset": True}),
    ],
)
def test_an_override_gives_everything_back(address, options):
    model = with_days()
    before, state = model.predict(ROWS), snapshot(model)
    with model.override(address, **options):
        model.predict(ROWS)
    assert model.predict(ROWS) == before
    assert [key for key in differing(snapshot(model), state) if not key.startswith("shelf.")] == []


def test_paths_of_an_inactive_target_are_saved_and_do_not_train(tmp_path):
    model = with_days()
    before = tensors(model, "counts./days")
    fitted(model.update("/days", active=False), ROWS).save(tmp_path / "model.relflow")
    loaded = rf.Model.load(tmp_path / "model.relflow").update("/days", active=True)
    assert differing(tensors(loaded, "counts./days"), before) == []


@pytest.mark.parametrize(("before", "after"), [(None, "kind"), ("kind", None)])
@pytest.mark.parametrize("reset", [True, False])
def test_by_is_structural_and_the_field_then_trains(before, after, reset):
    model = knowing(value=rf.Number(by=before))
    with pytest.raises(rf.SchemaError, match=r"/readings/value: by= decides.*reset=True"):
        model.update("/readings/value", by=after)
    fitted(model.update("/readings/value", by=after, reset=reset), ROWS)
    assert all(each.requires_grad for each in model.parameters())


def test_frozen_fields_keep_their_paths_through_a_change():
    model = knowing().freeze("/readings").extend("/", days=rf.Number(mask=True)).reset("/days")
    names = ("counts./dies.weight", ".kinds.")
    before = [tensors(model, name) for name in names]
    fitted(model, ROWS)
    assert [differing(tensors(model, name), each) for name, each in zip(names, before, strict=True)] == [[], []]


def test_resetting_a_target_keeps_a_vocabulary_shared():
    sharing = rf.Category(vocabulary="drug")
    readings = rf.Branch(length=4, drug=sharing, kind=sharing)
    model = awake(rf.Model.xs(page=sharing, readings=readings, dies=rf.Boolean(mask=True)), ROWS)
    fitted(model.reset("/dies"), stays(40))
    embedders = [model.embedder(address) for address in ("/page", "/readings/drug", "/readings/kind")]
    assert len({(each.vocabulary.labels, id(each.table.weight)) for each in embedders}) == 1
    assert "rare 39" in embedders[0].vocabulary.labels


def test_the_edition_is_fixed():
    with pytest.raises(rf.SchemaError, match="edition"):
        knowing().update("/", edition=1)
