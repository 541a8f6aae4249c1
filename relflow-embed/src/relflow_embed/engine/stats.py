"""What a run did."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class EmbedTrainStats:
    """What a training run read, trained and wrote. `metrics` has the last value of each of its metrics, by name."""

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
    count_scale: float = 1.0  # what the counts were multiplied by, to make enough updates and not too many
    new_tokens: int = 0  # those that no snapshot gave a starting vector
    start_cosine: float | None = None  # of an update: the old tokens' mean cosine with the vectors that they had
    resumed_pairs: int = 0  # those of `pairs_trained` that came with a checkpoint
    restarts: int = 0  # of Ray's actors

    def as_public_dict(self) -> dict[str, Any]:
        """The fields and the metrics in one dict that is safe to write as JSON. It leaves out `token_counts`."""
        return {
            name: value for name, value in vars(self).items() if name not in ("metrics", "token_counts")
        } | self.metrics
