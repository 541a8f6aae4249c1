"""Brings fields that earlier versions of these datatypes saved up to date.

The numbers here describe old files, so they are written out and do not follow the present modules.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Options = dict[str, Any]
State = dict[str, Tensor]


def category(version: int, options: Options, state: State) -> tuple[Options, State]:
    """Version 1 has no positive label."""
    return {"positive": None, **options}, state


def quantity(version: int, options: Options, state: State, ancestors: Sequence[Options]) -> tuple[Options, State]:
    """For a datatype with a `QuantityEmbedder`. In version 1, all waves may have one gain, which is not stored."""
    if version < 2 and "embedder.project.weight" in state and "embedder.waves.gains" not in state:
        in_list = any(branch.get("length") for branch in ancestors)
        state["embedder.waves.gains"] = torch.full((12,), 0.2 if in_list else 4.0)
        # A full sample, so that further training leaves the gains as they are.
        state["embedder.waves.sample"] = torch.zeros(128, dtype=torch.float64)
    return options, state


def number(version: int, options: Options, state: State, ancestors: Sequence[Options]) -> tuple[Options, State]:
    """In version 1, a decoder that does not say that it is curved is linear. Before 3, no curve is skewed."""
    if version < 3 and "decoder.head.weight" in state:
        state["decoder.skewed"] = torch.tensor(False)
    if version < 2 and "decoder.head.weight" in state:
        state.setdefault("decoder.curved", torch.tensor(False))
    return quantity(version, options, state, ancestors)
