"""Models that were trained before a value had its own time of being known. Their files are never regenerated.

The requests hold what later rules treat otherwise: a repeated key, a cleared value under `latest`, ages in an
aggregate, a later time column, a column of midnights, items timed by their event, and an entity with no rows.
"""

import json
from pathlib import Path

import pytest

import relflow as rf
from relflow_tools import score
from relflow_tools.live import RecordBuilder
from tests.core.masking.models import close

FOLDER = Path(__file__).with_name("live-1")


@pytest.mark.parametrize("name", ["customers", "orders"])
def test_a_stored_model_builds_its_records_and_scores_as_it_did(name):
    model = rf.Model.load(FOLDER / f"{name}.relflow")
    builder = RecordBuilder(model.provenance)
    for asked in json.loads((FOLDER / f"{name}.json").read_text()):
        records = builder.records(asked["tables"], asked["at"]).to_pylist()
        assert json.loads(json.dumps(records, default=str)) == close(asked["records"])
        answers = score(model, asked["tables"], at=asked["at"])
        assert [{"y": each["y"]} for each in answers] == close(asked["answers"])
