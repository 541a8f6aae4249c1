"""What a summary says of a field whose values are labels: how many are new, and nothing of their size."""

import typing
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from relflow.arrow.layouts import is_list
from relflow.arrow.summary import Summary
from relflow.datatype.labels import LabelField
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.nodes import RequestBase
from relflow_runtime.network.network import Network


def with_labels(summary: Summary, values: pa.Array, leaf: RequestBase, network: Network) -> Summary:
    vocabulary = network.leaves[leaf.address].vocabulary
    # Another kind of field may make its labels out of the values, as words are made out of a text.
    plain_labels = is_list(values.type) or issubclass(leaf.extension.components["TensorField"], LabelField)
    if vocabulary is not None and len(vocabulary) and plain_labels:
        summary = replace(summary, unknown=Summary.unknown_share(values, vocabulary))
    return replace(summary, bounds=()) if _holds_codes(leaf) else summary


def as_expected(training: Mapping[str, Summary], network: Network, epochs: int) -> dict[str, Summary]:
    """A stored training summary, with the share of new labels that fresh data of the same kind would have."""
    found = dict(training)
    for leaf in (leaf for leaf in network.schema.leaves if leaf.address in training):
        summary, vocabulary = training[leaf.address], network.leaves[leaf.address].vocabulary
        if vocabulary is not None and vocabulary.total:
            summary = replace(summary, unknown=max(summary.unknown or 0.0, _met_once(vocabulary, epochs)))
        found[leaf.address] = replace(summary, bounds=()) if _holds_codes(leaf) else summary
    return found


def _met_once(vocabulary: Vocabulary, epochs: int) -> float:
    """The share of training's labels that came up only once, which by Good and Turing is the chance of a new one."""
    counts = vocabulary.exposures.numpy()
    # Every epoch counts a label again, and the model may have gone back to an earlier epoch.
    least = int(counts[counts > 0].min())
    once = min(least, epochs or least)
    return float(counts[counts < 2 * once].sum() / counts.sum())


def _holds_codes(leaf: RequestBase) -> bool:
    """A field that takes text reads a number as a name too, and not as a quantity."""
    return any(str in (family, *typing.get_args(family)) for family in leaf.extension.types)
