import pytest

import relflow as rf
from tests.runtime.mutation.shoppers import declare

MODEL = declare()


def addresses(*selectors, **filters):
    return [node.address for node in MODEL.select(*selectors, **filters)]


def test_no_selector_selects_every_node():
    assert addresses() == ["/", "/age", "/city", "/size", "/orders", "/orders/sku", "/orders/price", "/buys"]


def test_selectors_unite_in_schema_order():
    found = addresses("/buys", rf.Number, MODEL.select("/age"), lambda node: node.name == "sku")
    assert found == ["/age", "/orders/sku", "/orders/price", "/buys"]


def test_within_and_where_narrow_a_selection():
    assert addresses(rf.Category, within="/orders") == ["/orders/sku"]
    assert addresses(within="/orders", where=rf.Number) == ["/orders/price"]
    assert addresses(rf.Category, where=lambda node: node.topk == 5) == ["/city", "/orders/sku"]


def test_only_its_address_selects_the_root():
    assert addresses(rf.Branch) == ["/orders"]
    assert addresses(lambda node: node.parent.address == "/orders") == ["/orders/sku", "/orders/price"]


def test_an_unknown_address_is_answered_with_the_closest():
    with pytest.raises(rf.SchemaError, match=r"/orders/sk is not an address.*'/orders/sku'"):
        MODEL.select("/orders/sk")


@pytest.mark.parametrize("verb", ["delete", "reset", "freeze", "unfreeze"])
def test_a_change_that_matches_nothing_is_refused(verb):
    assert MODEL.select(rf.Hash) == ()
    with pytest.raises(rf.SchemaError, match="Hash matches no field"):
        getattr(MODEL, verb)(rf.Hash)


@pytest.mark.parametrize("selector", [3, int, None])
def test_what_is_not_a_selector_is_refused(selector):
    with pytest.raises(rf.SchemaError, match="Pass an address, a node, a datatype"):
        MODEL.select(selector)
