"""Models whose answers depend on their input, without the cost of a fit."""

import pytest
import torch
from hypothesis import settings


def quick(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def awake(model, data):
    """The model with the labels of `data`, and with noise in every weight, since some start at zero."""
    model.encode(data, strata="train")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return model


def close(expected):
    """Nested output, to compare with another whose floats may differ by rounding."""
    if isinstance(expected, dict):
        return {name: close(value) for name, value in expected.items()}
    if isinstance(expected, list):
        return [close(value) for value in expected]
    return pytest.approx(expected, abs=1e-5, rel=1e-5) if isinstance(expected, float) else expected
