"""The layers whose gradients are written by hand agree with plain torch, a list or a row at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close

from relflow.datatype import residual_block
from relflow.datatype.residual_block import GatedBlock
from relflow_runtime.batching.layouts import numbered
from relflow_runtime.network.item_pool import SCORE_BOUND, ItemPool, Lists
from relflow_runtime.network.segments import Lookup, Segments
from tests.runtime.records import DEVICES


def drawn(*shape, device="cpu"):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)
    return values.to(device).requires_grad_()


def shaken(module):
    """With weights far from their first values, which are ones and zeros in places."""
    with torch.no_grad():
        for parameter in module.double().parameters():
            parameter.add_(drawn(*parameter.shape), alpha=0.3)
    return module


def assert_same(ours, plain, inputs, tolerance=1e-9):
    direction = drawn(*plain.shape, device=plain.device)
    found = [[each, *torch.autograd.grad(each, inputs, direction, materialize_grads=True)] for each in (ours, plain)]
    assert_close(*found, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("rows", [5, 1500])
@pytest.mark.parametrize("strength", [1.0, 0.25])
def test_the_gated_block_is_its_layers_in_turn(rows, strength, monkeypatch):
    monkeypatch.setattr(residual_block, "_VALUES_AT_ONCE", 5000)
    block, tokens = shaken(GatedBlock(8, 12, strength)), drawn(rows, 8)
    normed = block.norm(tokens)
    plain = tokens + strength * block.out(functional.silu(block.gate(normed)) * block.value(normed))
    with torch.no_grad():
        assert_close(block(tokens), plain)
    assert_same(block(tokens), plain, [tokens, *block.parameters()])


def test_the_gated_block_finds_a_weight_that_was_registered_again():
    block, tokens = shaken(GatedBlock(8, 8)), drawn(5, 8)
    before = block(tokens)
    prune.remove(prune.identity(block.norm, "weight"), "weight")
    assert_close(block(tokens), before)


def summary_of(pool, items, counted):
    later = torch.arange(len(items) - 1, -1, -1).to(items)
    scores = pool.score(items) - (0 if pool.decay is None else later.log1p()[:, None] * pool.decay)
    weights = (SCORE_BOUND * (scores / SCORE_BOUND).tanh()).exp()
    each = weights.repeat_interleave(items.shape[1] // weights.shape[1], dim=1)
    weighted, total = (each * items).sum(0), items.sum(0)
    plain = [weighted / each.sum(0).clamp(min=1e-6), total / max(len(items), 1), (total / 8).asinh()]
    summary = pool.out(torch.cat(plain)) + pool.count(counted)
    if pool.recent is None:
        return summary
    return summary + pool.recent(torch.cat([items[-1:].sum(0), (weighted / 4).asinh(), weights.sum(0).log1p()]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recency", [True, False])
@pytest.mark.parametrize("sizes", [[0, 3, 0, 1, 7, 0], [0, 0], [2, 0, 1] * 100], ids=["mixed", "empty", "many"])
def test_the_pool_summarises_each_list_on_its_own(sizes, recency, device):
    pool, tokens = shaken(ItemPool(16, 2, recency)).to(device), drawn(sum(sizes), 16, device=device)
    after = np.array([size - 1 - place for size in sizes for place in range(size)], np.int64)
    lists = Lists.of(np.arange(len(sizes)).repeat(sizes), after, np.array(sizes), None).to(torch.device(device))
    each = zip(tokens.split(sizes), lists.counted.double(), strict=True)
    plain = torch.stack([summary_of(pool, items, counted) for items, counted in each])
    with torch.no_grad():
        assert_close(pool(tokens, lists), plain, rtol=1e-5, atol=1e-5)
    assert_same(pool(tokens, lists), plain, [tokens, *pool.parameters()], tolerance=1e-5)


def test_a_weighted_sum_of_runs_is_a_product_with_a_sparse_matrix():
    rows, weights, owner = drawn(5, 3), drawn(5).detach(), np.array([0, 0, 2, 2, 2])
    plain = (functional.one_hot(torch.from_numpy(owner), 4).T * weights) @ rows
    assert_same(Segments.of(owner, np.array([0, 2, 2, 5])).sum(rows, weights), plain, [rows])


@pytest.mark.parametrize("learning", [True, False])
def test_a_lookup_sums_the_rows_of_its_terms(learning):
    random, sizes = np.random.default_rng(0), [3, 256, 70_000]
    terms = [random.integers(3, size=40), random.integers(250, 256, (2, 40)), random.integers(65_530, 65_540, 40)]
    rows = drawn(sum(sizes), 2)
    plain = sum(own[term].view(-1, 40, 2).sum(0) for own, term in zip(rows.split(sizes), terms, strict=True))
    assert_same(Lookup.of(list(zip(terms, sizes, strict=True)), learning)(rows), plain, [rows])


@given(st.lists(st.integers(0, 9)) | st.lists(st.integers(-(2**62), 2**62)))
def test_keys_get_the_same_number_only_if_they_are_equal(keys):
    numbers, count = numbered(np.array(sorted(keys), np.int64))
    assert (numbers.tolist(), count) == ([sorted(set(keys)).index(key) for key in sorted(keys)], len(set(keys)))
