"""The graph of a `Forest`: ONNX's TreeEnsemble, in which every split compares a number."""

import numpy as np

from relflow.datatype.graph import Symbol
from relflow_data.tabular.forest import Forest

#: The family of operators that has TreeEnsemble, and the first version with it.
DOMAIN, OPSET = "ai.onnx.ml", 5
#: TreeEnsemble's number for a split that goes left if the value is at most the threshold.
_AT_MOST = 0


def scores(forest: Forest, features: Symbol) -> Symbol:
    """`(outputs, records)` singles. As in NumPy, the leaves are summed in doubles."""
    graph, (splits, trees) = features.graph, forest.features.shape
    matrix, read = _with_subsets(forest, features)
    # A tree that is only a leaf needs a root too, which has that leaf on both sides.
    kept = (forest.real | (np.arange(splits) == 0)[:, None]).T
    children = np.where(forest.real, forest.children, -1).astype(np.int64).transpose(0, 2, 1)  # (2, trees, splits)
    roots, tree = kept.sum(1).cumsum() - kept.sum(1), np.arange(trees)[:, None]
    left, right = np.where(children < 0, tree * (splits + 1) + ~children, roots[tree] + children)[:, kept].tolist()
    left_is_leaf, right_is_leaf = (children < 0).astype(np.int64)[:, kept].tolist()
    found = graph.op(
        "TreeEnsemble",
        matrix,
        domain=DOMAIN,
        n_targets=forest.outputs,
        tree_roots=roots.tolist(),
        nodes_modes=np.full(kept.sum(), _AT_MOST, np.uint8),
        nodes_featureids=read.T[kept].tolist(),
        nodes_splits=np.where(forest.subsets < 0, forest.thresholds, 0.5).T[kept].astype(np.float64),
        nodes_missing_value_tracks_true=np.where(forest.missing_right, 0, 1).T[kept].tolist(),
        nodes_truenodeids=left,
        nodes_trueleafs=left_is_leaf,
        nodes_falsenodeids=right,
        nodes_falseleafs=right_is_leaf,
        leaf_targetids=(np.arange(trees) % forest.outputs).repeat(splits + 1).tolist(),
        leaf_weights=forest.leaves.T.ravel().astype(np.float64),
    )
    return graph.op("Transpose", found.cast(np.float32))


def subset_columns(forest: Forest) -> np.ndarray:
    """`(n, 2)`: each distinct pair of a feature and a subset of its labels that some split tests, ascending."""
    on_labels = forest.subsets >= 0
    return np.unique(np.stack([forest.features[on_labels], forest.subsets[on_labels]], axis=1), axis=0)


def _with_subsets(forest: Forest, features: Symbol) -> tuple[Symbol, np.ndarray]:
    """The `(records, columns)` doubles that the trees read, and the `(splits, trees)` column of each split.

    Before the features comes a column for each subset, which is 1 where the label is outside it.
    """
    graph, pairs = features.graph, subset_columns(forest)
    matrix, read = graph.op("Transpose", features).cast(np.float64), forest.features + len(pairs)
    if not len(pairs):
        return matrix, read
    labelled, on_labels = np.unique(pairs[:, 0]), forest.subsets >= 0
    inside = np.unpackbits(forest.members, axis=1, bitorder="little").astype(np.bool_)
    # No subset has the code `beyond` of its feature, so that stands for NaN and for all later ones.
    tables = [inside[pairs[pairs[:, 0] == feature, 1]].T for feature in labelled]
    beyond = np.array([each.nonzero()[0].max(initial=-1) + 1 for each in tables])
    codes = features[labelled]
    codes = (codes < beyond[:, None]).where(codes, beyond[:, None]).cast(np.int64)
    flags = [
        graph.constant(~np.pad(table[:end], ((0, 1), (0, 0))))[codes[at]]
        for at, (table, end) in enumerate(zip(tables, beyond, strict=True))
    ]
    keys = [len(inside), 1]
    read[on_labels] = (pairs @ keys).searchsorted(np.stack([forest.features, forest.subsets], -1)[on_labels] @ keys)
    return graph.cat([graph.cat(flags).cast(np.float64), matrix]), read
