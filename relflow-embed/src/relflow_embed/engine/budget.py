"""How many updates a run makes. One factor multiplies all the counts, so their proportions stay."""

import logging
import math

import relflow as rf
from relflow_embed.engine.spool import Spool
from relflow_embed.manifest.spec import Compute

#: The budget of updates, unless the manifest gives one. Counted text and baskets ask for far fewer for each distinct
#: pair, and the smallest budget takes a minute or two, so that only counts from a much larger corpus are scaled down.
_BUDGET_FOR_A_PAIR, _SMALLEST_BUDGET = 500, 2 * 10**9

#: In each of 5 epochs. In 200,000 words, a word's inflection is among its 10 nearest for 7% at 600 updates a token in
#: all, and for 14% at 1,900. In 30,000 words, more than 3,000 brought nothing.
_MIN_TOKEN_UPDATES = 400
#: An epoch of this many updates takes a few seconds. An input that fills one is not small, however rare its tokens.
_SMALL_EPOCH = 2 * 10**7

logger = logging.getLogger("relflow.embed")


def boost(pairs: Spool, compute: Compute, untrained_tokens: int) -> float:
    """The factor, from 1, that gives back the updates that subsampling took, and gives a small input enough.

    word2vec drops frequent words first, so its windows reach further and stay full. Pairs that are counted already can
    only be lost: two thirds of them in text. Held-out analogies are solved 1.8 times as often with them made up.
    """
    least = compute.min_token_updates
    if least is None:
        least = _MIN_TOKEN_UPDATES if compute.subsample else 0
    wanted = max(pairs.count if compute.subsample else 0, min(least * untrained_tokens, _SMALL_EPOCH))
    return wanted / pairs.weight if 0 < pairs.weight < wanted else 1.0


def scale(pairs: Spool, compute: Compute, boost: float) -> float:
    """The factor to train with: `boost`, or less if that would exceed the budget."""
    asked = pairs.weight * compute.epochs * boost
    if not 1 <= asked < math.inf:
        raise rf.DataError(
            f"The pairs' counts make {asked:.3g} updates, and a run takes a finite number, from 1. "
            "Scale the counts, or change params.compute.embed_epochs."
        )
    budget = compute.max_updates or max(_SMALLEST_BUDGET, _BUDGET_FOR_A_PAIR * pairs.distinct)
    if asked <= budget:
        return boost
    logger.warning(
        f"The pairs' counts make {asked:.3g} updates, so all are multiplied by {budget / asked:.3g} to make "
        f"{budget:.3g}. params.compute.embed_max_updates sets that budget."
    )
    return boost * budget / asked
