"""The graph of `Network.forward` and `Network.decode`, with each datatype's own part."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from relflow.datatype import checks
from relflow.datatype.decoder import UNNORMALIZED_SCALE
from relflow.datatype.export import Choices, Decoded, ExportBase, Source, through
from relflow.datatype.graph import Graph, Symbol
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.nodes import Branch, RequestBase
from relflow.tokens import Tokens
from relflow_runtime.batching.encoder import Draw
from relflow_runtime.network.label_layers import LabelCounts, Match
from relflow_runtime.network.leaf import key_of
from relflow_runtime.network.network import Network
from relflow_runtime.onnx import branches, label_matches
from relflow_runtime.onnx.items import Items, acting
from relflow_runtime.onnx.label_matches import Holding, Seen
from relflow_runtime.onnx.token_sums import Terms

#: The state of a position that a mask skips.
SKIPPED = -1
#: The other states that a scorer gives. A datatype may change them into any.
_GIVEN = Tokens.valued.value, Tokens.null.value, Tokens.masked.value


class Passes:
    """Building it records the passes down and up the tree. `tokens` then has every branch's."""

    def __init__(self, network: Network, exports: Mapping[str, ExportBase]) -> None:
        self.network, self.schema, self.exports = network, network.schema, exports
        self.graph, self.width = Graph(), network.schema.d_model
        self.salt = Draw.fixed(self.schema).salt
        self.vocabularies: list[Choices] = []
        self.items: dict[str, Items] = {}
        for address, branch in self.schema.branches.items():
            parent = self.items[branch.parent.address] if branch.ancestors else None
            self.items[address] = Items(self.graph, branch, parent, self.schema.counts_cut_items)
        self.sources = {str(leaf.address): self._source(leaf) for leaf in self.schema.leaves}
        self._given = {address: source.state for address, source in self.sources.items()}
        terms = {address: Terms(self.graph) for address in self.items}
        for leaf in self.schema.leaves:
            self._embed(leaf, terms[leaf.parent.address])
        self._holdings = {
            address: Holding(leaf, self.items[leaf.parent.address], *source.held)
            for address, source in self.sources.items()
            if source.held is not None and self.schema.holds(leaf := self.schema.requests[address])
        }
        self._matches = [
            (own, above, label_matches.matching(own, self._holdings[above.address]))
            for own in self._holdings.values()
            for above in own.leaf.matched_leaves
            if above.address in self._holdings
        ]
        self.seen = {
            address: self._seen(leaf) for address, leaf in self.schema.read_uncut.items() if address in self._holdings
        }
        self.tokens: dict[str, Symbol] = {}
        for branch in self.schema.branches.values():
            self._down(branch, terms[branch.address])
        for branch in reversed(list(self.schema.branches.values())):
            self._up(branch)

    def vocabulary(self, labels: Choices) -> int:
        first = labels.fields[0] if isinstance(labels, Vocabulary) else labels
        if all(each is not first for each in self.vocabularies):
            self.vocabularies.append(first)
        return next(number for number, each in enumerate(self.vocabularies) if each is first)

    def referred(self, source: Source, address: str) -> Source:
        own, other = (self.schema.requests[each].parent.address for each in (source.address, address))
        seen = copy.copy(self.sources[address])  # It shares the list of readings.
        seen.state, seen.count, seen._own = self._given[address], source.count, None
        if own != other:
            seen._above = self.items[own].climb(other)
            seen.state = seen.state[seen._above]
        return seen

    def _source(self, leaf: RequestBase) -> Source:
        items, masks = self.items[leaf.parent.address], acting(leaf)
        if leaf.always_hidden and not any(mask.skip and not mask.always for mask in masks):
            state = SKIPPED if any(mask.skip for mask in masks) else Tokens.masked.value
            given = self.graph.full([items.count], state, np.int64)
        else:
            given = self.graph.input(f"{leaf.address}:state", np.int64, items.axis)
        return Source(
            self,
            leaf.address,
            given,
            items.count,
            items.axis,
            self.network.leaves[leaf.address].vocabulary,
            leaf.always_hidden,
        )

    def _seen(self, leaf: RequestBase) -> Seen:
        own = self.network.leaves[leaf.address].vocabulary
        for reading in self.sources[leaf.address].readings:
            if own is not None and reading.get("vocabulary") == self.vocabulary(own):
                return Seen(self.graph, leaf.address, reading)
        raise checks.fault(leaf, "Export.embed holds labels that it has not read. Use source.labels or label_sets.")

    def _embed(self, leaf: RequestBase, terms: Terms) -> None:
        node, source = self.network.leaves[leaf.address], self.sources[leaf.address]
        if not leaf.always_hidden:
            with checks.calling(leaf, "Export.embed"):
                vectors = self.exports[leaf.address].embed(source)
                if not isinstance(vectors, Symbol):
                    raise checks.fault(
                        leaf, f"Export.embed returned {vectors!r:.80}. Return a symbol (items, d_model)."
                    )
            terms.vectors(vectors, source.valued, node.gate)
        states = _GIVEN if source.state is self._given[leaf.address] else range(len(node.states))
        terms.chosen(source.state, node.states * node.gate, states)

    def _match(self, own: Holding, above: RequestBase) -> tuple[Match, torch.Tensor]:
        node = self.network.leaves[own.leaf.address]
        assert node.matches is not None
        match = node.matches[key_of(above.address)]
        assert isinstance(match, Match)
        return match, node.gate * self.network.leaves[above.address].gate

    def _down(self, branch: Branch, terms: Terms) -> None:
        items = self.items[branch.address]
        if branch.ancestors:
            above = self.tokens[branch.parent.address]
            branches.inherit(self.network.branches[branch.address], above, items, terms)
        for own, other, matches in self._matches:
            if own.items is items:
                match, gate = self._match(own, other)
                terms.linear(matches.unsqueeze(0), (match.mark * gate)[None])
        self.tokens[branch.address] = terms.total(items.count, self.width)

    def _up(self, branch: Branch) -> None:
        module, items, tokens = self.network.branches[branch.address], self.items[branch.address], self.tokens
        own = through(module.block, tokens[branch.address])
        if branch.ancestors:
            own, summary = branches.summarize(module, own, items, self.width)
            tokens[branch.parent.address] += summary
        tokens[branch.address] = own
        for leaf in branch.leaves:
            node = self.network.leaves[leaf.address]
            if node.kinds is not None and leaf.address in self._holdings:
                kinds = label_matches.by_kind(node.kinds, own, self._holdings[leaf.address], self.width)
                tokens[branch.parent.address] += kinds * (node.gate * module.gate)
        for holding, above, matches in self._matches:
            match, gate = self._match(holding, above)
            if holding.items is items and match.pool is not None:
                scope = above.enclosing_scopes[-1].address
                tokens[scope] += label_matches.matched(match, own, matches, items, self.items[scope], self.width) * gate

    def decoded(self, leaf: RequestBase) -> Decoded:
        items, decoder = self.items[leaf.parent.address], self.network.leaves[leaf.address].decoder
        assert decoder is not None
        own, *above = leaf.ancestors
        ancestors = [
            self.tokens[own.address],
            *(self.tokens[each.address][items.climb(each.address)] for each in above),
        ]
        pooled = self._pooled(decoder.ancestor_pool, ancestors[decoder.unconditioned_levels :], items)
        scores = [path(weights) for path, weights in self._paths(leaf)]
        counted = self.graph.op("Sum", *scores) if scores else 0.0
        return Decoded(pooled, counted, partial(self._pointed, leaf, pooled))

    def _pooled(self, pool: Any, tokens: list[Symbol], items: Items) -> Symbol:
        pooled, graph = tokens[0], self.graph
        if pool.views:
            views = [through(view, token) for view, token in zip(pool.views, tokens, strict=True)]
            if pool.query is None:
                pooled = graph.op("Mean", *views)
            else:
                weights = graph.stack([through(pool.query, view) for view in views]).softmax()  # (n, heads, levels)
                split = graph.stack(views).reshape(items.count, pool.heads, self.width // pool.heads, len(views))
                pooled = (split * weights.unsqueeze(2)).sum().reshape(items.count, self.width)
        pooled = through(pool.block, pooled)
        if pool.normalizes:
            return through(pool.norm, pooled)
        scaled: Symbol = pooled * (UNNORMALIZED_SCALE * pool.norm.weight) + pool.norm.bias
        return scaled

    def _paths(self, target: RequestBase) -> list[tuple[Callable[[LabelCounts], Symbol], Any]]:
        found, records = [], self.items["/"].count
        for address in self.schema.counted:
            node, source = self.network.leaves[address], self.sources[address]
            if node.counts is None or key_of(target.address) not in node.counts:
                continue
            weights, items = node.counts[key_of(target.address)], self.items[node.leaf.parent.address]
            if node.embedder.binds_measures and source.measures is not None:
                slots, numbers = source.measures
                found.append(
                    (label_matches.measured(Holding(node.leaf, items, slots, items.index), numbers, records), weights)
                )
            elif address in self._holdings:
                found.append((label_matches.counted(self._holdings[address], records), weights))
        return found

    def _pointed(
        self, target: RequestBase, pooled: Symbol, pointer: Any, features: Any
    ) -> tuple[Symbol, Symbol, Symbol]:
        held = []
        for leaf in target.label_holders if self.network.leaves[target.address].vocabulary else ():
            node = self.network.leaves[leaf.address]
            if leaf.address in self._holdings and node.gate.any():
                holding = self._holdings[leaf.address]
                held.append((holding, self.tokens[leaf.parent.address][holding.index] + node.role))
        named = {holding.leaf.address for holding, _ in held}
        seen = [self.seen[leaf.address] for leaf in self.schema.uncut_holders(target) if leaf.address in named]
        return label_matches.pointed(pointer, features, target, self.items[target.parent.address], pooled, held, seen)
