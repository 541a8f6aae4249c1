"""A datatype may read another leaf's input, in its own geometry, and never a hidden value."""

from typing import Literal

import numpy as np
import pytest
import torch

import relflow as rf
from relflow.plugins.registry import registry

VALUED, NULL, PADDED, MASKED = rf.Tokens.valued, rf.Tokens.null, rf.Tokens.padded, rf.Tokens.masked


def define(packed):
    """A number, less the one at another address."""
    extension = rf.Extension(name="gap", types=(int | float,), packed=packed)

    @extension.register
    class Request(rf.RequestBase):
        type: Literal["gap"] = "gap"
        to: str

        def references(self):
            return (self.to,)

    @extension.register
    class TensorField(rf.ValueField):
        @classmethod
        def encode(cls, field, request, context):
            Request.seen = other = context.references[request.to]
            base = other.place(other.values.to_pylist()).ravel()[field.placement]
            return (np.array(field.values.to_pylist()) - base).astype(np.float32)

    @extension.register
    class Embedder(rf.ValueEmbedder):
        def vectors(self, content):
            return content[:, None] * torch.linspace(-1, 1, 64)

    return Request


@pytest.fixture
def gap():
    yield define
    registry.manager.unregister(name="gap")
    registry._scripted.discard("gap")


def orders(*lists):
    return [{"lines": [{"x": x} for x in lines]} for lines in lists]


ROWS = [
    {"base": None, "hide": False, "orders": orders([1])},
    {"base": 100, "hide": False, "orders": orders([0, 101, 102], [103])},
    {"base": 200, "hide": True, "orders": orders([], [4])},
    {"base": 300, "hide": False, "orders": orders([305])},
]


def nested(request, **mask):
    lines = rf.Branch(length=2, x=request(to="/base"))
    base = rf.Number(mask=rf.Mask(query="hide", **mask))
    return rf.Model.xs(embed=True, orders=rf.Branch(length=2, lines=lines), base=base)


def test_a_packed_field_gets_its_ancestors_input_at_each_kept_item(gap):
    request = gap(packed=True)
    assert nested(request).encode(ROWS)["/orders/lines/x"].content.tolist() == [1, 1, 2, 3, 4, 5]
    assert request.seen.state.tolist() == [NULL, VALUED, VALUED, VALUED, MASKED, VALUED]
    assert request.seen.values.to_pylist() == [100, 100, 100, 300]
    assert (request.seen.address, request.seen.rows.tolist()) == ("/base", [1, 1, 1, 3])


def test_a_padded_field_gets_it_in_schema_geometry(gap):
    request = gap(packed=False)
    content = nested(request).encode(ROWS)["/orders/lines/x"].content
    assert content.tolist() == [[[1, 0], [0, 0]], [[1, 2], [3, 0]], [[0, 0], [4, 0]], [[5, 0], [0, 0]]]
    assert request.seen.dense[2].tolist() == [[PADDED, PADDED], [MASKED, PADDED]]


@pytest.mark.parametrize("packed", [True, False])
def test_a_sibling_may_be_declared_later(gap, packed):
    model = rf.Model.xs(items=rf.Branch(length=2, x=gap(packed)(to="/items/base"), base=rf.Number))
    batch = model.encode([{"items": [{"x": 5, "base": 1}, {"x": 9, "base": 2}]}])
    assert batch["/items/x"].content.flatten().tolist() == [4, 7]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("mask", [{}, {"skip": True}, {"reconstruct": True}])
def test_only_a_visible_reference_changes_the_output(gap, packed, mask):
    model = nested(gap(packed), **mask)
    changed = [row | {"base": 7} for row in ROWS]
    before, after = (model.predict(rows)["embedding"].to_pylist() for rows in (ROWS, changed))
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True, False]


def test_a_reference_is_hidden_by_the_same_draw_as_its_leaf(gap):
    request = gap(packed=True)
    model = rf.Model.xs(x=request(to="/base"), base=rf.Number(mask=rf.Mask(rate=0.5, reconstruct=True)))
    hidden = model.encode([{"x": 0, "base": n} for n in range(40)], "train")["/base"].inferred.tolist()
    assert 5 < sum(hidden) < 35
    assert request.seen.values.to_pylist() == [n for n in range(40) if not hidden[n]]


@pytest.mark.parametrize("address", ["/missing", "base", "/a/x", "/a", "/off", "/b/base", "/a/inner/base"])
def test_only_another_active_leaf_of_an_enclosing_branch_can_be_referred_to(gap, address):
    other = rf.Branch(length=2, base=rf.Number)
    own = rf.Branch(length=2, x=gap(packed=True)(to=address), inner=other)
    with pytest.raises(rf.SchemaError, match=f"/a/x: it cannot refer to '{address}'"):
        rf.Model.xs(base=rf.Number, off=rf.Number(active=False), a=own, b=other)


def test_a_bare_address_in_place_of_a_tuple_is_the_plugins_fault(gap):
    request = gap(packed=True)
    request.references = lambda self: self.to
    with pytest.raises(rf.PluginError, match=r"/x: datatype 'gap'.*Return a tuple"):
        rf.Model.xs(base=rf.Number, x=request(to="/base"))
