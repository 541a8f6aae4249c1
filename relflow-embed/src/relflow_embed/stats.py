"""What a run did."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class EmbedTrainStats:
    """`metrics` has the catalogue's names. In the public dict they stand beside the other fields."""

    run_id: str
    step: str
    backend: str
    workers: int
    epochs: int
    dim: int
    kinds: list[str]
    tokens_read: int = 0
    pair_rows_read: int = 0
    pair_rows_selected: int = 0
    unknown_pairs: int = 0
    distinct_pairs: int = 0
    pair_sources: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    snapshot: str = ""
    observations: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    token_counts: Any = field(default=None, repr=False)

    def as_public_dict(self) -> dict[str, Any]:
        """Small, and safe to write as JSON."""
        return {
            name: value for name, value in vars(self).items() if name not in ("metrics", "token_counts")
        } | self.metrics
