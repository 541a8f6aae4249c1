"""Using a snapshot: tokens' neighbours, and word2vec's file format."""

from relflow_embed.query.neighbors import neighbors, write_neighbors
from relflow_embed.sinks.word2vec import export

__all__ = ["export", "neighbors", "write_neighbors"]
