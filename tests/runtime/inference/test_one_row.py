"""What spares a prediction its fixed cost changes no result."""

import gc
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

import relflow as rf
from tests.runtime.records import customers, fitted, tiny


def with_answers():
    orders = rf.Branch(length=8, sku=rf.Category(mask=True), price=rf.Number(mask=True), late=rf.Boolean)
    return tiny(orders=orders)


def test_a_blank_field_trains_and_predicts_as_if_it_were_embedded():
    quick, plain, rows = with_answers(), with_answers(), customers()
    assert quick.network.blank == {"/churns", "/orders/sku", "/orders/price"}
    plain.network.blank = frozenset()
    for model in (quick, plain):
        fitted(model, rows, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05))
    assert_close(quick.state_dict(), plain.state_dict())
    plain.load_state_dict(quick.state_dict())
    assert quick.predict(rows).equals(plain.predict(rows))


@pytest.mark.parametrize("mask", [rf.Mask(rate=0.5, reconstruct=True), rf.Mask(skip=True, reconstruct=True)])
def test_a_field_that_is_sometimes_shown_or_is_skipped_is_not_blank(mask):
    assert not tiny(churns=rf.Boolean(mask=mask)).network.blank


def test_a_prediction_leaves_nothing_for_the_garbage_collector():
    model, row = fitted(with_answers(), customers()), pa.Table.from_pylist(customers(1))
    model.predict(row)
    gc.collect()
    gc.disable()
    try:
        model.predict(row)
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [0, 1, 40, 400])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.int8(), pa.uint64(), pa.bool_()], ids=str)
def test_few_labels_are_numbered_as_many_are(count, kind):
    values = pa.array(np.random.default_rng(0).integers(30, size=count)).cast(kind)
    labels, ids = rf.Labels.numbered(rf.RaggedField.packed(values, rf.Address("x"), np.arange(count) + 7))
    distinct = list(dict.fromkeys(values.to_pylist()))
    for each in (labels, pickle.loads(pickle.dumps(labels))):
        assert each.objects.tolist() == each.dictionary.to_pylist() == distinct
        assert (each.dictionary.type, each.row) == ((kind, 7) if count else (pa.null(), None))
    assert ids.tolist() == [distinct.index(value) for value in values.to_pylist()]


def test_a_fit_validates_on_a_union_of_integers_and_floats():
    numbers = np.arange(48)
    union = pa.UnionArray.from_sparse(pa.array(numbers % 2, pa.int8()), [pa.array(numbers), pa.array(numbers / 2)])
    mixed, plain = (pa.table({"x": x, "y": numbers > 9}) for x in (union, np.where(numbers % 2, numbers / 2, numbers)))
    first, second = (fitted(rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True)), each, each) for each in (mixed, plain))
    assert first.predict(mixed).equals(second.predict(plain))
