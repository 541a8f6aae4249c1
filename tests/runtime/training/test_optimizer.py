import pytest
import torch
from lightning import Callback
from torch import nn

import relflow as rf
from relflow_runtime.training.optimizer import LazyAdamW, clip_gradients
from tests.runtime.records import customers, fitted, tiny


def random(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def sparse(rows, values, size):
    return torch.sparse_coo_tensor(torch.tensor([rows]), values, (size, values.shape[1]), check_invariants=True)


def test_lazy_updates_are_adamw_on_the_batchs_rows_and_leave_the_others_alone():
    lazy, plain = nn.Parameter(random(6, 4, seed=0)), nn.Parameter(random(6, 4, seed=0))
    optimizer = LazyAdamW([{"params": [lazy]}])
    settings = {name: optimizer.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")}
    reference = torch.optim.AdamW([plain], **settings)
    for step, rows in enumerate([[0, 1, 2, 3, 4, 5], [1, 1, 4], [], [0, 4], [5, 2, 5]]):
        lazy.grad = sparse(rows, random(len(rows), 4, seed=step + 1), 6)
        plain.grad = lazy.grad.to_dense()
        wholes = [plain.data, *(reference.state[plain][name] for name in ("exp_avg", "exp_avg_sq") if step)]
        before = [whole.clone() for whole in wholes]
        optimizer.step(), reference.step()
        others = [row for row in range(6) if row not in rows]
        for whole, old in zip(wholes, before, strict=True):
            whole[others] = old[others]
        torch.testing.assert_close(lazy, plain, rtol=0, atol=1e-6)


@pytest.mark.parametrize("by_value", [False, True])
@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_sparse_gradients_are_clipped_as_torch_clips_dense_ones(limit, by_value):
    ours, theirs = ([nn.Parameter(torch.zeros(5, 4)) for _ in range(3)] for _ in range(2))
    ours[0].grad, ours[1].grad = sparse([1, 3, 1], random(3, 4, seed=0), 5), random(5, 4, seed=1)
    for own, other in zip(ours[:2], theirs, strict=False):
        other.grad = own.grad.to_dense().clone()
    clip_gradients(ours, limit, by_value)
    (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(theirs, limit)
    torch.testing.assert_close([own.grad.to_dense() for own in ours[:2]], [other.grad for other in theirs[:2]])


def test_a_fit_clips_the_gradient_of_every_step():
    norms = []

    class Spy(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            gradients = [each.grad.to_dense().flatten() for each in pl_module.parameters() if each.grad is not None]
            norms.append(float(torch.cat(gradients).norm()))

    fitted(tiny(), customers(), gradient_clip_val=0.01, callbacks=Spy())
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


class Trace(Callback):
    """The weights after every step, and each row's value when its label was admitted."""

    def __init__(self):
        self.steps, self.first = [], torch.zeros(0, 16)

    def on_before_backward(self, trainer, pl_module, loss):
        self.first = torch.cat([self.first, pl_module.embedder("/name").table.rows().detach()[len(self.first) :]])

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.steps.append([each.detach().clone() for each in watched(pl_module)])


def watched(model):
    return model.embedder("/name").table.rows(), model.decoder("/churns").head.weight


@pytest.mark.parametrize(
    "optimizer", [None, lambda parameters: torch.optim.AdamW(parameters, 0.01)], ids=["lazy", "dense"]
)
def test_the_kept_weights_are_a_moving_average_that_forgets_faster_at_first(optimizer):
    trace, rows = Trace(), [{**row, "name": row["id"] // 2} for row in customers(80)]
    options = {"max_epochs": 2, "average": 0.8, "restore_best": False, "optimizer": optimizer, "callbacks": trace}
    model = fitted(tiny(name=rf.Category), rows, rows[:4], **options)
    table = head = 0
    for step, (rows_then, head_then) in enumerate(trace.steps, 1):
        kept = (1 - 0.2 / (1 - 0.8**step)) * (1 - 1 / step) ** 2
        table = kept * table + (1 - kept) * torch.cat([rows_then, trace.first[len(rows_then) :]])
        head = kept * head + (1 - kept) * head_then
    torch.testing.assert_close(watched(model), (table, head), rtol=0, atol=1e-6)


def test_a_small_table_learns_what_a_large_one_does():
    rows = [{**row, "name": row["id"] % 23, "shop": row["id"] // 9} for row in customers(80)]
    small, large = (tiny(name=rf.Category, shop=rf.Category) for _ in range(2))
    large.embedder("/name").vocabulary.reserve(2**16)
    for model in (small, large):
        fitted(model, rows, max_epochs=2)
    for address in ("/name", "/shop"):
        torch.testing.assert_close(*(each.embedder(address).table.rows() for each in (small, large)), rtol=0, atol=1e-5)
