"""Errors say where the fault is in attributes, which reach another process too."""

import pickle

import pytest

import relflow as rf
from relflow.errors import NotInstalledError, requiring


def sent(raised):
    return pickle.loads(pickle.dumps(raised.value))


def test_a_bad_value_has_its_address_and_row():
    model = rf.Model.xs(orders=rf.Branch(length=2, sku=rf.Category))
    with pytest.raises(rf.DataError) as raised:
        model.encode([{"orders": [{"sku": 1.0}]}, {"orders": [{"sku": 2.0}, {"sku": 0.5}]}], rf.Strata.train)
    error = sent(raised)
    assert (error.address, error.row, error.option) == ("/orders/sku", 1, None)
    assert str(error) == str(raised.value)
    assert str(error).startswith("/orders/sku: row 1 has 0.5")


def test_a_bad_argument_has_its_name_and_a_message_with_its_flag():
    with pytest.raises(rf.SchemaError, match=r"^learning_rate=-1 is not") as raised:
        rf.Model.xs(x=rf.Number, y=rf.Number(mask=True)).fit([{"x": 1, "y": 2}] * 20, learning_rate=-1)
    assert sent(raised).option == "learning_rate"
    assert sent(raised).command_message.startswith("--learning-rate -1 is not")


def test_the_message_for_a_command_shows_no_password():
    error = rf.SchemaError.of_option("monitor", "is wrong.", "postgresql://me:secret@host/db")
    assert "secret" not in f"{error} {error.command_message}"


def test_a_missing_part_says_what_to_install():
    with pytest.raises(NotInstalledError, match="Install relflow-runtime") as raised, requiring("rf.Model"):
        raise ModuleNotFoundError(name="relflow_runtime")
    assert isinstance(raised.value, ImportError)
