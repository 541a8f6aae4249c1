"""What infer takes from the roles that records carry."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import relflow as rf
from relflow_data.roles import Roles
from relflow_tools.cli import infer as command_module
from relflow_tools.cli.options import command
from relflow_tools.infer import infer
from relflow_tools.infer import proposal as proposal_module

N = 300
RANDOM = np.random.default_rng(0)
#: Nothing in the names or the values gives a role away.
PLAIN = pa.table(
    {
        "shop": RANDOM.choice(["a", "b", "c"], N),
        "at": RANDOM.integers(10**8, size=N).astype("datetime64[s]"),
        "since": RANDOM.permutation(N),
        "orders": [[{"total": total, "back": total % 0.1 > 0.05}] for total in RANDOM.random(N).tolist()],
        "again": RANDOM.random(N) < 0.5,
        "soon": RANDOM.random(N) < 0.3,
    }
)


def records(*targets):
    roles = Roles(targets=targets, keys=("shop",), cutoff="at", ages=("since",))
    return PLAIN.replace_schema_metadata(roles.attached(PLAIN.schema).metadata)


def inputs(proposal):
    return set(proposal.schema.requests) - {leaf.address for leaf in proposal.schema.targets}


@pytest.mark.parametrize("form", ["table", "dataset", "file", "folder"])
def test_no_target_key_or_cutoff_is_an_input(form, tmp_path, monkeypatch):
    monkeypatch.setattr(proposal_module, "SAMPLE_ROWS", 200)
    table = records("again", "soon", "orders/back", "gone")
    for name in "a", "b":
        pq.write_table(table, tmp_path / f"{name}.parquet")
    data = {"table": table, "dataset": ds.dataset(table), "file": tmp_path / "a.parquet", "folder": tmp_path}[form]
    proposal = infer(data, "again")
    assert inputs(proposal) == {"/since", "/orders/total"}
    assert {address: reason.partition(":")[0] for address, reason in proposal.left_out.items()} == {
        "/shop": "a key",
        "/at": "the cutoff",
        "/orders/back": "another target",
        "/soon": "another target",
    }


def test_without_roles_those_columns_are_inputs_and_an_age_is_taken_for_a_row_number():
    assert inputs(infer(PLAIN, "again")) == {"/shop", "/at", "/orders/total", "/orders/back", "/soon"}


def test_only_its_own_name_keeps_a_column_with_a_role():
    proposal = infer(records("again", "soon", "orders/back"), "again", keep=["soon", "shop", "at", "orders"])
    assert inputs(proposal) == {"/shop", "/at", "/since", "/orders/total", "/soon"}
    assert "kept on request (another target" in proposal.reasons["/soon"]


def test_the_rest_of_a_nested_target_is_no_input():
    assert inputs(infer(records("orders"), "/orders/back")) == {"/since", "/again", "/soon"}


def test_the_only_target_need_not_be_named(tmp_path):
    app = typer.Typer()
    app.command()(command(command_module.infer))
    pq.write_table(records("again"), tmp_path / "one.parquet")
    result = CliRunner().invoke(app, [str(tmp_path / "one.parquet"), "--json"])
    assert json.loads(result.stdout)["schema"] == infer(records("again"), "again").schema.model_dump(mode="json")
    with pytest.raises(rf.SchemaError, match=r"2 targets: again, soon.*--target"):
        infer(records("again", "soon"))
    with pytest.raises(rf.SchemaError, match="No target is named"):
        infer(PLAIN)


def test_only_the_training_split_informs_a_schema(tmp_path):
    for name, rows in {"train": slice(200), "validate": slice(200, 250), "test": slice(250, N)}.items():
        pq.write_table(records("again")[rows], tmp_path / f"{name}.parquet")
    assert infer(tmp_path).yaml == infer(records("again")[:200]).yaml
