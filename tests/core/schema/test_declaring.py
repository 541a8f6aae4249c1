"""What a declaration means, which ones are refused, and that it survives JSON."""

import copy
import functools
import json
import pickle

import pytest

import relflow as rf


def everything():
    masks = [0.25, rf.Mask(query=("flags", 3), skip=True, reconstruct=True)]
    lines = rf.Branch(length=4, overflow="head", mask=masks, fields={"a/b": rf.Number(query=(), weight=0.5)})
    return rf.Schema(
        d_model=12,
        n_heads=3,
        seed=7,
        embed=True,
        type=rf.Category(query=("meta", "kind"), mask=True, topk=2),
        old=rf.Number(active=False),
        home=rf.Branch(length=rf.Number, fields=rf.Boolean, lines=lines),
    )


@pytest.mark.parametrize(
    "travel", [lambda s: rf.Schema.from_json(s.to_json()), lambda s: pickle.loads(pickle.dumps(s)), copy.deepcopy]
)
def test_a_schema_comes_back_equal_and_bound(travel):
    schema = travel(everything())
    assert schema == everything()
    assert schema.to_json() == everything().to_json()
    assert list(schema.requests) == ["/type", "/old", "/home/length", "/home/fields", "/home/lines/a~1b"]
    leaf = schema.requests[rf.Address("home", "lines", "a/b")]
    assert (type(leaf), leaf.query, leaf.weight, leaf.parent.address) == (rf.Number, (), 0.5, "/home/lines")
    assert leaf.parent.mask == (rf.Mask(rate=0.25), rf.Mask(query=("flags", 3), skip=True, reconstruct=True))


def test_json_holds_every_option_and_no_preset():
    saved = json.loads(rf.Model.sm(x=rf.Number, items=rf.Branch(length=2)).schema.to_json())
    assert saved.keys() == rf.Schema.model_fields.keys()
    assert saved["d_model"] == 128
    assert saved["fields"]["x"].keys() == rf.Number.model_fields.keys() - {"vocabulary_name"}  # only if it is given
    assert saved["fields"]["items"]["overflow"] == "tail"


@pytest.mark.parametrize("text", ["", "[]", b"\xff\xfe\xfa", "{}", '{"fields": {"x": {}}}', "[" * 100_000], ids=len)
def test_other_json_is_refused(text):
    with pytest.raises(rf.SchemaError):
        rf.Schema.from_json(text)


@pytest.mark.parametrize(("size", "width"), [("xs", 64), ("sm", 128), ("md", 256), ("lg", 384), ("xl", 512)])
def test_a_preset_sets_the_width_and_keywords_override_it(size, width):
    schema = getattr(rf.Model, size)(x=rf.Number).schema
    assert (schema.d_model, schema.n_layers > 0) == (width, size != "xs")
    assert getattr(rf.Model, size)(d_model=16, x=rf.Number).schema.d_model == 16


def test_a_datatype_makes_any_keyword_a_field():
    names = ["d_model", "batch_size", "embed", "seed", "fields", "schema", "self", "cls", "mask", "query"]
    fields = dict.fromkeys(names, rf.Number)
    schema = rf.Model.xs(**fields, inner=rf.Branch(**fields)).schema
    assert list(schema.fields) == [*names, "inner"]
    assert list(schema.fields["inner"].fields) == names
    assert schema.d_model == 64
    assert rf.Schema.from_json(schema.to_json()) == schema


def test_one_declaration_can_stand_in_several_places():
    branch = rf.Branch(length=2, x=rf.Number)
    first = rf.Schema(a=branch, b=branch)
    second = rf.Schema(c=first.fields["a"])
    assert [leaf.address for leaf in (*first.leaves, *second.leaves)] == ["/a/x", "/b/x", "/c/x"]
    assert second.fields["c"].source_keys == ("c",)


def test_an_inactive_leaf_is_declared_and_never_read():
    model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True, active=False), embed=True)
    assert list(model.schema.requests) == ["/x", "/y"]
    assert model.encode([{"x": 1}], strata="train").keys() == ["/x"]
    assert model.predict([{"x": 1}]).column_names == ["embedding"]


def test_a_branch_with_an_empty_query_groups_its_parents_columns():
    model = rf.Model.xs(group=rf.Branch(query=(), mask=rf.Mask(query="hide"), x=rf.Number))
    assert model.encode([{"x": 1, "hide": False}, {"x": 2, "hide": True}])["/group/x"].content.tolist() == [1, 0]


def nested(depth):
    return functools.reduce(lambda node, _: rf.Branch(length=1000, a=node), range(depth), rf.Number)


def test_branches_nest_to_the_limit():
    row = functools.reduce(lambda value, _: [{"a": value}], range(12), 5)
    assert rf.Model.xs(d_model=4, a=nested(12)).encode([{"a": row}])["/a" * 13].content.tolist() == [5]
    assert len(rf.Schema(a=nested(32)).branches) == 33


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: rf.Number(mask=1), "mask=1 is not a mask"),
        (lambda: rf.Number(mask=0), "mask=0 is not a mask"),
        (lambda: rf.Number(mask=[True, "hide"]), "mask='hide' is not a mask"),
        (lambda: rf.Number(mask=1.5), "rate=1.5"),
        (lambda: rf.Mask(rate=float("nan")), "rate=nan"),
        (lambda: rf.Mask(rate=True), "rate=True"),
        (lambda: rf.Number(weight=-1), "weight=-1"),
        (lambda: rf.Number(query=3), "query=3"),
        (lambda: rf.Number(wieght=1), "Number: 'wieght' is not an option. The closest name is 'weight'"),
        (lambda: rf.Number(name="x"), "'name' is not an option"),
        (lambda: rf.Number("price"), "Number takes keywords"),
        (lambda: rf.Mask(0.1), "Mask takes keywords"),
        (lambda: rf.Branch(32), "Branch takes keywords"),
        (lambda: rf.Branch(length=0), "length=0"),
        (lambda: rf.Branch(length=True), "length=True"),
        (lambda: rf.Branch(length=10**9), "length=1000000000"),
        (lambda: rf.Branch(length=2, overflow="last"), "'tail', 'head' or 'error'"),
        (lambda: rf.Branch(price=float), "A field's value is a datatype or a Branch"),
        (lambda: rf.Schema(fields={"x": float}), "The field 'x' is"),
        (lambda: rf.Schema(fields={"": rf.Number}), "not empty"),
        (lambda: rf.Schema(fields=[rf.Number]), "fields= takes a dict"),
        (lambda: rf.Schema(x=rf.Number, fields={"x": rf.Number}), "Declare it once"),
        (lambda: rf.Schema(x=rf.Number(active=False)), "no active leaf"),
        (lambda: rf.Schema(x=rf.Number, d_model=10), "n_heads=4 must divide d_model=10"),
        (lambda: rf.Schema(x=rf.Number, d_model=2**20), "d_model=1048576"),
        (lambda: rf.Schema(embed=True, embedding=rf.Number(mask=True)), "/embedding: its output clashes"),
        (lambda: rf.Schema(a=nested(33)), "at most 32 deep"),
        (lambda: rf.Schema(fields=dict.fromkeys(map(str, range(10_001)), rf.Number())), "at most 10,000 fields"),
        (lambda: rf.Schema(price=rf.Number).leaf("/prize"), "closest name is '/price'"),
        (lambda: rf.Number().address, "no place in a tree"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(declare, message):
    with pytest.raises(rf.SchemaError, match=message):
        declare()


def test_printing_shows_the_tree_with_types_masks_and_sizes():
    model = rf.Model.xs(orders=rf.Branch(length=3, sku=rf.Category(mask=0.1)), again=rf.Boolean(mask=True))
    title, orders, sku, again = str(model).splitlines()
    assert "d_model=64" in title
    assert "─ orders: Branch(length=3)" in orders
    assert sku.startswith("│  └─ sku: Category(mask=Mask(rate=0.1))")
    assert again.startswith("└─ again: Boolean(mask=True)")
    assert all(line.endswith(" parameters") for line in (title, orders, sku, again))
