"""From the tokens of a leaf's ancestors to its raw predictions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from relflow.address import Address
from relflow.datatype.residual_block import RECORD_STRENGTH, GatedBlock
from relflow.schema.tree import Schema
from relflow.structs.packages import Prediction

UNNORMALIZED_SCALE = 0.25


class DecoderBase(nn.Module, ABC):
    """Pools one token from each ancestor, from the leaf's own item up to the root.

    The own item's token holds the leaf's siblings. `conditioned=False` leaves it out, unless it is the root's.

    A subclass may define `point(pooled, held)`. It is called after `decode` for a field that names a vocabulary, with
    `(positions, d_model)` vectors in either geometry, and the `Held` labels of their records. It returns None, or a
    TensorDict with a row for each position, which joins the payload.

    Attributes:
        address: The field's address.
        request: The field's options.
        normalized: False gives `decode` a small multiple of the pooled vector, and not a layer-normalised one.
            Predictions then start near the average, which suits a head of one number on few rows. A saved model keeps
            the setting that it was built with.
        score_member: The payload's member that is one number for each position, such as a logit. The direct path is
            added to it after `decode`.
        zero_is_prior: True if a payload of zeros predicts training's own rate or mean. `Model.baseline` then needs no
            training rows.
        comparable_loss: If training minimises another loss than validation reports, the training metric that is in the
            unit of the latter. Learning curves show that one.
        task: Lets trees and a regression learn the target too. It says what the targets' content and the scores are:
            for "binary", 0 or 1 and the log odds; for "number", the number and its mean; for "classes", a label as an
            input's `features="label"` has it, and a last axis with a logit for each slot or place. `loss` and `write`
            pass their scores through `prediction.blended`, and an Export through `decoded.blended`.
    """

    normalized: ClassVar[bool] = True
    score_member: ClassVar[str | None] = None
    zero_is_prior: ClassVar[bool] = False
    comparable_loss: ClassVar[str | None] = None
    task: str | None = None

    def __init__(self, schema: Schema, address: Address, conditioned: bool = True) -> None:
        super().__init__()
        self.address = address
        self.request = schema.requests[address]
        self.conditioned = conditioned
        width = schema.d_model
        ancestors = self.request.ancestors
        #: How many of the nearest ancestors are left out.
        self.unconditioned_levels = 0 if conditioned or len(ancestors) == 1 else 1
        levels = len(ancestors) - self.unconditioned_levels
        self.ancestor_pool = _Pool(width, levels, schema.n_heads, self.request.pooling == "query", self.normalized)

    def attach(self, embedder: Any) -> None:
        """Called once with the leaf's embedder, so that a decoder can make tables from its vocabulary."""

    def calibrate(self, module: Any, decoded: Iterable[tuple[Prediction, Any]]) -> None:
        """Called once as `fit` ends, to adjust the final weights. Iterating `decoded` predicts training rows again.

        It gives a prediction and its batch, as `loss` gets them. A decoder that does not iterate costs nothing. It is
        skipped for a frozen decoder, and when a time limit leaves too little.
        """

    def pool(self, tokens: Sequence[Tensor]) -> Tensor:
        """One `(n, d_model)` vector for each position, from its ancestors' tokens, nearest first."""
        pooled: Tensor = self.ancestor_pool(tokens[self.unconditioned_levels :])
        return pooled

    @abstractmethod
    def decode(self, pooled: Tensor) -> Any:
        """A TensorDict of raw predictions, with the leading shape of `pooled`."""


class _Pool(nn.Module):
    normalizes: Tensor

    def __init__(self, width: int, levels: int, heads: int, learned: bool, normalizes: bool) -> None:
        super().__init__()
        self.heads = heads
        self.views = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(levels if levels > 1 else 0)
        )
        self.query = nn.Linear(width, heads) if learned and levels > 1 else None
        self.block = GatedBlock(width, 2 * width, RECORD_STRENGTH)
        self.norm = nn.LayerNorm(width)
        self.register_buffer("normalizes", torch.tensor(normalizes))
        self._normalizes = normalizes  # A branch on the tensor would wait for a GPU.

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._normalizes = bool(self.normalizes)

    def forward(self, tokens: Sequence[Tensor]) -> Tensor:
        pooled = tokens[0]
        if self.views:
            views = torch.stack([view(token) for view, token in zip(self.views, tokens, strict=True)])  # (levels, n, d)
            if self.query is None:
                pooled = views.mean(0)
            else:
                weights = self.query(views).softmax(0)  # (levels, n, heads)
                pooled = (views.unflatten(-1, (self.heads, -1)) * weights[..., None]).sum(0).flatten(1)
        pooled = self.block(pooled)
        result: Tensor = (
            self.norm(pooled)
            if self._normalizes
            else self.norm.bias.addcmul(pooled, self.norm.weight, value=UNNORMALIZED_SCALE)
        )
        return result
