"""An exported blend predicts what the model does, since its features are the same to the last bit."""

from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import onnx
import pyarrow as pa
import pytest

import relflow as rf
from relflow.datatype.graph import Graph
from relflow_data.tabular.arrays import NUMPY
from relflow_data.tabular.boosting import Examples, Settings, boost
from relflow_runtime.blend import members, teaching
from relflow_runtime.onnx import trees
from relflow_runtime.onnx.arrays import GraphArrays
from relflow_runtime.onnx.file import _serialized
from relflow_runtime.training import weighing
from relflow_scoring import Scorer
from relflow_scoring.graph import Graph as Session
from tests.conformance.specimen import JOINS, Exported, defined
from tests.runtime.onnx.test_graph import HIDE, SKIP, TARGETS, near, orders, shared, shoppers, taught


def people(seed, count, strangers=0):
    rows = shoppers(seed, count, strangers)
    for at, row in enumerate(rows):
        now = datetime(2024, 1, 1) + timedelta(hours=37 * at)
        row |= {"now": now if at % 9 else None, "place": [at % 7, at / 3], "next": row["buys"][0], "tier": at % 3}
        for order in row["orders"] or ():
            order["placed"] = None if order["day"] is None else now - timedelta(days=order["day"], seconds=at)
    return rows


TRAIN, VALIDATE, TEST = people(0, 110), people(1, 30), people(2, 24, strangers=4)
SCHEMAS = {
    "every input": {
        "now": rf.DateParts,
        "place": rf.Vector(width=2),
        "likes": rf.Cluster(bounds=(2, 3)),
        "tags": rf.Set,
        "orders": orders(
            {"kind": rf.Enum(labels=["m", "kg"]), "size": rf.Number(by="kind")},
            placed=rf.Elapsed(since="/now"),
            day=rf.Quantile,
        ),
        "tier": rf.Enum(labels=[0, 1, 2, 3], mask=True),
        **TARGETS,
    },
    "masks, matches and a pointer": {
        "likes": shared(),
        "home": rf.Branch(mask=SKIP, rooms=rf.Number),
        "orders": orders({"length": 4, "mask": SKIP, "sku": shared()}, mask=HIDE, top=shared()),
        "next": shared(mask=True, topk=30),
    },
}


@pytest.fixture(autouse=True)
def few_trees_and_every_member(monkeypatch):
    monkeypatch.setattr(teaching, "Settings", partial(Settings, rounds=4))
    monkeypatch.setattr(weighing, "best_weights", lambda task, scores, *_: np.full(len(scores), 1 / len(scores)))


def blend_of(**declared):
    return taught(rf.Model.xs(d_model=8, **declared), TRAIN).fit_trees(TRAIN, VALIDATE)


@pytest.mark.parametrize("declared", SCHEMAS.values(), ids=SCHEMAS)
def test_an_exported_blend_has_the_same_features_and_predictions(declared, monkeypatch):
    plans, matrices, features = [], [], members.features
    pruned = members.Members.pruned
    monkeypatch.setattr(members.Members, "pruned", lambda self: plans.append(self.plan) or pruned(self))
    model = blend_of(**declared)
    assert set(model.members) == {f"/{name}" for name in (*TARGETS, "tier", "next") if name in declared}
    assert all(members.LINEAR in each.members for each in model.blend.members.targets.values())

    def with_every_feature(records, plan, arrays):
        every = features(records, plans[0], arrays)
        matrices.append(every) if arrays is NUMPY else arrays.graph.output("every", every, "features", "records")
        return features(records, plan, arrays)

    monkeypatch.setattr(members, "features", with_every_feature)
    scorer, run = Scorer.load(model.to_onnx()), Session.run
    monkeypatch.setattr(Session, "run", lambda *given: matrices.append((found := run(*given))["every"]) or found)
    table = pa.Table.from_pylist(TEST)
    nulls = pa.table({each.name: pa.nulls(2, each.type) for each in table.schema})
    empty = pa.Table.from_pylist([TEST[1] | {"orders": [], "tags": []}], table.schema)
    for rows in (table, table[3:4], nulls, empty):
        assert scorer.predict(rows, warn=False).to_pylist() == near(model.predict(rows, warn=False).to_pylist())
        np.testing.assert_array_equal(matrices.pop(), matrices.pop(), strict=True)
    assert scorer.predict(table[:0]) == model.predict(table[:0])


def test_trees_send_missing_values_and_labels_the_same_way():
    random = np.random.default_rng(0)
    matrix = np.stack([random.normal(size=900), random.integers(12, size=900), random.integers(70, size=900)])
    answers = (matrix[0] > 0) * (matrix[1] % 3 > 0) + (matrix[2] % 2)
    matrix = np.where(random.random(matrix.shape) < 0.1, np.nan, matrix).astype(np.float32)
    forest = boost(Settings("multiclass", classes=3, labelled=[1, 2], rounds=5), Examples(matrix, answers))
    assert (forest.subsets >= 0).any()
    lone = forest.children.copy()
    lone[:, :, 0] = np.arange(lone.shape[1])
    forest = replace(forest, children=lone)  # The first tree is only a leaf.
    matrix[1:, :20], matrix[0, 20:22] = 999, [np.inf, -np.inf]
    edges = forest.thresholds[forest.real & (forest.features == 0)]
    matrix[0, -len(edges) :] = edges
    graph = Graph()
    scores = GraphArrays(graph).forest(forest, graph.input("features", np.float32, 3, "rows"))
    graph.output("scores", scores, 3, "rows")
    found = Session(_serialized(graph, "{}"), 1, "trees").run({"features": matrix})["scores"]
    np.testing.assert_allclose(found, forest.scores(matrix), rtol=1e-6)


def test_a_plugin_without_the_ability_stays_with_the_network():
    with defined(export=Exported):
        plain = rf.datatype("specimen")
        model = blend_of(likes=rf.Category, tier=plain(), spend=plain(mask=True), stays=rf.Boolean(mask=True))
        assert (set(model.members), model.blend.members.fields) == ({"/stays"}, ("/", "/likes"))
        blended, exported = model.predict(TEST, warn=False), Scorer.load(model.to_onnx()).predict(TEST, warn=False)
        assert exported == near(blended.to_pylist())
        model.blend.members = None
        alone = model.predict(TEST, warn=False)
        assert (blended["spend"] == alone["spend"], blended["stays"] == alone["stays"]) == (True, False)
        assert trees.DOMAIN not in {each.domain for each in onnx.load_from_string(model.to_onnx()).opset_import}


def test_a_plugin_with_the_ability_is_read_once_and_refused_without_its_export(monkeypatch):
    with defined(**JOINS) as extension:
        model = blend_of(tier=rf.datatype("specimen")(), spend=rf.datatype("specimen")(mask=True))
        file = model.to_onnx()
        assert Scorer.load(file).predict(TEST, warn=False) == near(model.predict(TEST, warn=False).to_pylist())
        read = {each.name for each in onnx.load_from_string(file).graph.input}
        assert read == {"records", "/tier:state", "/tier:numbers"}
        monkeypatch.setattr(extension.components["Export"], "write", Exported.write)
        with pytest.raises(rf.PluginError, match=r"decoded\.blended"):
            model.to_onnx()
        monkeypatch.setattr(extension.components["Export"], "encode", rf.ExportBase.encode)
        with pytest.raises(rf.SchemaError, match=r"/tier \(specimen has no Export.encode"):
            model.to_onnx()
