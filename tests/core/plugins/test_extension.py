"""What an Extension accepts as components and as data."""

import datetime
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pytest

import relflow as rf
from relflow.plugins import extension as extension_module
from relflow.plugins import registry as registry_module


@pytest.fixture(autouse=True)
def borrowed(monkeypatch):
    """An empty registry, once the real one has loaded what these tests borrow."""
    components = rf.Boolean.extension.components
    fresh = registry_module.Registry()
    monkeypatch.setattr(registry_module, "registry", fresh)
    monkeypatch.setattr(extension_module, "registry", fresh)
    return components


@pytest.fixture
def make(borrowed):
    def make(*components, **options):
        extension = rf.Extension("probe", (bool,), packed=True, **options)

        @extension.register
        class Request(rf.RequestBase):
            type: Literal["probe"] = "probe"
            beside: str | None = None

            def post_bind_validate(self):
                if self.beside and self.beside not in self.parent.fields:
                    raise ValueError(f"no {self.beside} in {self.parent.address}")

        for name in ("TensorField", "Embedder", *components):
            extension.register(borrowed[name])
        return extension

    return make


def test_defining_an_extension_makes_it_a_datatype_that_json_can_name(make):
    request = make().components["Request"]
    assert rf.Probe is rf.datatype("probe") is request
    schema = rf.Schema.from_json(rf.Schema(x=rf.Probe(beside="x")).to_json())
    assert (type(schema.fields["x"]), schema.fields["x"].beside) == (request, "x")
    assert rf.Model(schema).encode([{"x": True}])["/x"].content.tolist() == [1]


def test_a_second_extension_of_one_name_replaces_the_first_with_a_warning(make):
    make()
    with pytest.warns(UserWarning, match="'probe'.*replaces"):
        second = make()
    assert rf.Probe.extension is second


def test_an_unknown_datatype_offers_the_closest():
    with pytest.raises(rf.PluginError, match="closest name is 'number'"):
        rf.datatype("numbr")
    with pytest.raises(AttributeError, match="closest name is 'Number'"):
        _ = rf.Numbr


def test_post_bind_validate_sees_the_tree_when_declared_and_when_restored(make):
    make()
    text = rf.Schema(inner=rf.Branch(x=rf.Probe(beside="y"), y=rf.Probe)).to_json()
    with pytest.raises(rf.SchemaError, match="/inner/x: no y in /inner"):
        rf.Schema(inner=rf.Branch(x=rf.Probe(beside="y")), y=rf.Probe)
    with pytest.raises(rf.SchemaError, match="/inner/x: no z in /inner"):
        rf.Schema.from_json(text.replace('"beside": "y"', '"beside": "z"'))


@pytest.mark.parametrize(
    ("components", "leaf", "branch", "message"),
    [
        ((), {"embed": True}, {}, "no Decoder, which embed=True"),
        ((), {"mask": True}, {}, "no Decoder, which a reconstructing mask"),
        (("Decoder",), {}, {"mask": True}, "no loss"),
        (("output",), {}, {}, "no write"),
        (("learn",), {}, {}, "no observe"),
    ],
)
def test_a_field_that_needs_a_missing_component_is_refused_unless_inactive(make, components, leaf, branch, message):
    make(*components)
    with pytest.raises(rf.PluginError, match=f"/b/x: datatype 'probe': it has {message}"):
        rf.Schema(b=rf.Branch(x=rf.Probe(**leaf), **branch))
    with pytest.raises(rf.SchemaError, match="no active leaf"):
        rf.Schema(b=rf.Branch(x=rf.Probe(**leaf, active=False), **branch))


def test_a_missing_dependency_names_what_to_install(make):
    make(requires={"json": "python", "absent_package.part": "acme[extra]"})
    with pytest.raises(rf.PluginError, match=r"/x: .*Install acme\[extra\]"):
        rf.Model.xs(x=rf.Probe)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "Signed"}, "lowercase"),
        ({"name": "branch"}, "not 'branch'"),
        ({"types": int}, "must be a tuple"),
        ({"types": (Decimal,)}, "no Arrow equivalent"),
        ({"arrow": {Decimal: pa.types.is_decimal}}, "not in types"),
        ({"contract": 99}, "Upgrade relflow-core"),
    ],
)
def test_a_faulty_extension_is_refused_and_not_registered(options, message):
    with pytest.raises(rf.PluginError, match=message):
        rf.Extension(**{"name": "probe", "types": (int,), **options})
    assert "Probe" not in dir(rf)


def test_a_faulty_component_is_refused_with_the_fix(make):
    def los(): ...
    def loss(module, prediction, batch, strata): ...
    def write(module, prediction): ...

    class Decoder: ...

    class TensorField(rf.TensorFieldBase): ...

    class Request(rf.RequestBase): ...

    extension = make()
    for component, message in {
        los: "closest name is 'loss'",
        loss: "no type annotation",
        write: r"\(module, prediction, datatype\)",
        Decoder: "subclass of relflow.DecoderBase",
        TensorField: "Define new",
        Request: r'Literal\["probe"\]',
    }.items():
        with pytest.raises(rf.PluginError, match=f"datatype 'probe': .*{message}"):
            extension.register(component)


def union(mode, first, second):
    """first[0], second[1], first[2], after a slice."""
    codes, members = pa.array([9, 5, 9, 5], pa.int8()), [pa.array([None, *first]), pa.array([None, *second])]
    if mode == "sparse":
        return pa.UnionArray.from_sparse(codes, members, type_codes=[5, 9])[1:]
    return pa.UnionArray.from_dense(codes, pa.array(range(4), pa.int32()), members, type_codes=[5, 9])[1:]


@pytest.mark.parametrize("mode", ["sparse", "dense"])
def test_a_union_within_a_family_is_promoted_unless_a_value_would_change(mode):
    extension = rf.Extension("probe", (int | float,))
    assert extension.prepare(union(mode, [1, 2, None], [0.5, 1.5, 2.5])).equals(pa.array([1.0, 1.5, None]))
    lossy = extension.prepare(union(mode, [2**60 + 1, 2, 3], [0.5, 1.5, 2.5]))
    assert pa.types.is_union(lossy.type)
    assert lossy.to_pylist() == [2**60 + 1, 1.5, 3]


def test_a_union_across_two_families_is_refused():
    extension = rf.Extension("probe", (str, bytes))
    assert [extension.prepare(pa.array([value])).to_pylist() for value in ("a", b"a")] == [["a"], [b"a"]]
    with pytest.raises(rf.DataError, match=r"/x: .*probe takes str or bytes"):
        extension.prepare(union("dense", "abc", [b"a", b"b", b"c"]), "/x")


@pytest.mark.parametrize(
    ("types", "array", "expected"),
    [
        ((str,), pa.array(["b", None, "b"]).dictionary_encode(), ["b", None, "b"]),
        ((str,), pa.array([["a"], None], pa.list_(pa.dictionary(pa.int8(), pa.string()))), [["a"], None]),
        ((int,), pa.chunked_array([[[[1]]], [[[2, 3], None]]]), [[[1]], [[2, 3], None]]),
        ((float,), pa.array([1.0, float("nan")]), [1.0, None]),
        ((str,), pa.array([None, float("nan")]), [None, None]),
        ((dict,), pa.array([{"a": 1}]), [{"a": 1}]),
        ((dict,), pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), [[("a", 1)]]),
        ((bytes,), pa.array([b"x" * 16], pa.uuid()), [b"x" * 16]),
    ],
)
def test_containers_and_encodings_are_traversed_to_their_values(types, array, expected):
    prepared = rf.Extension("probe", types).prepare(array)
    assert prepared.to_pylist() == expected
    assert "dictionary" not in str(prepared.type)


@pytest.mark.parametrize(("atom", "value"), [(int, True), (int, [0.5]), (datetime.date, datetime.datetime.min)])
def test_a_neighbouring_type_is_not_in_a_family(atom, value):
    with pytest.raises(rf.DataError, match=f"probe takes {atom.__name__}"):
        rf.Extension("probe", (atom,)).prepare(pa.array([value]))


def test_a_matcher_keeps_the_logical_type_that_it_accepts():
    extension = rf.Extension("probe", (bytearray,), arrow={bytearray: lambda datatype: datatype == pa.uuid()})
    assert extension.prepare(pa.array([b"x" * 16], pa.uuid())).type == pa.uuid()


def test_a_datatype_written_for_a_later_contract_is_refused():
    with pytest.raises(rf.PluginError, match="'ahead': it needs plugin contract 2, and this relflow has 1"):
        rf.Extension(name="ahead", types=(int,), contract=2)
