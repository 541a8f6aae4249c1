"""Hospital stays, each a list of readings of several kinds, and a tiny model that has every direct path."""

import numpy as np

import relflow as rf
from tests.core.masking.models import awake

LEVELS = {"pulse": 80.0, "ph": 7.4, "platelets": 250_000.0}


def stays(count=24):
    """Lists of none to four readings. Rare kinds and drugs keep coming, so tables outgrow 16 rows."""
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        kinds = [*random.choice(list(LEVELS), 3).tolist(), f"rare {number}"][::-1][: number % 5]
        readings = [
            {
                "kind": kind,
                "value": LEVELS.get(kind, 1.0) * (1 + random.normal() / 10),
                "drug": f"d{random.integers(40)}",
                "notes": [f"n{random.integers(5)}" for _ in range(2)],
            }
            for kind in kinds
        ]
        rows.append({"page": "home", "readings": readings, "dies": number % 3 == 0, "days": float(number % 7)})
    return rows


def ward(value=None, **declared):
    label = {"p_unavailable": 0}
    readings = rf.Branch(
        length=4,
        kind=rf.Category(**label),
        value=value or rf.Number(by="kind"),
        drug=rf.Category(**label),
        notes=rf.Set(**label),
    )
    fields = {"page": rf.Category(**label), "readings": readings, "dies": rf.Boolean(mask=True)}
    return rf.Model.xs(**{"d_model": 16, "batch_size": 8, **fields, **declared})


def knowing(**declared):
    return awake(ward(**declared), stays())
