"""Where trained vectors go: a Parquet file or a Qdrant collection."""

from relflow_embed.sinks.snapshot import check_sink, read_snapshot, write_snapshot

__all__ = ["check_sink", "read_snapshot", "write_snapshot"]
