"""A model beside its scorer, and where the two disagree."""

import math
import re

import pyarrow as pa
import torch

import relflow as rf
import relflow_scoring
from relflow_scoring import Scorer

#: An exported model cannot be reset; the model holds nested lists as large ones; Arrow spells an offset its own way.
_UNSHARED = re.compile(
    r", or discard its labels with model.reset\(.*\)|large_(?=list)|(\.0+)?(Z|[+-][\d:]+)(?=, with a)"
)


def taught(rows, **fields):
    """A model that has learned its labels and scales, with every weight moved from its start, which is often zero."""
    model = rf.Model.xs(d_model=8, **{"answer": rf.Boolean(mask=True)} | fields)
    model.encode([{"answer": at % 2 == 0} | row for at, row in enumerate(rows)], "train")
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def close(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and close(list(one.values()), list(other.values()))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(close, one, other))
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=2e-5) if isinstance(one, float) else one == other


def same_place_and_remedy(given, expected):
    """For values that the model quotes as Arrow converted them, and the scorer as they were given."""
    parts = re.compile(r"^[^:]*:|row \d+|\. [A-Z][^.]*\.$").findall
    return isinstance(given, str) and parts(given) == parts(expected)


def outcome(predict, data, error):
    """The rows of the prediction, or the message that refuses it."""
    try:
        predicted = predict(data, warn=False)
    except error as refusal:
        return _UNSHARED.sub("", str(refusal))
    return predicted if isinstance(predicted, list) else predicted.to_pylist()


class Pair:
    def __init__(self, rows, **fields):
        self.model = taught(rows, **fields)
        self.scorer = Scorer.load(self.model.to_onnx())
        self.answered = self.refused = 0

    def disagreements(self, data):
        """Records are given as they are, and also as a table if Arrow can hold them."""
        expected = outcome(self.model.predict, data, rf.DataError)
        refused = isinstance(expected, str)
        self.refused, self.answered = self.refused + refused, self.answered + (not refused)
        forms = [(data, close)]
        if refused and "does not convert to Arrow" in expected:
            # That message quotes pyarrow's own, which the scorer does without.
            forms = [(data, lambda given, expected: isinstance(given, str))]
        elif isinstance(data, list) and data and all(isinstance(row, dict) and row for row in data):
            names = dict.fromkeys(name for row in data for name in row if isinstance(name, str))
            table = pa.table({name: pa.array([row.get(name) for row in data], from_pandas=True) for name in names})
            respelled = refused and (repr(table.to_pylist()) != repr(data) or "Decimal(" in repr(data))
            forms = [(data, same_place_and_remedy if respelled else close), (table, close)][: 1 + bool(names)]
        return [
            f"{data!r:.200} as a {type(form).__name__}\n   model: {expected!s:.300}\n  scorer: {given!s:.300}"
            for form, agree in forms
            if not agree(given := outcome(self.scorer.predict, form, relflow_scoring.DataError), expected)
        ]

    def assert_agree(self, cases):
        found = [each for data in cases for each in self.disagreements(data)]
        assert not found, "\n".join(found)
