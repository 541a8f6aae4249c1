"""The snapshot that an update starts from."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_embed.engine.sgns import Table
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.sinks import read_snapshot

_REMEDY = "Start from a snapshot that a training run wrote."
#: Below this mean cosine, what was built on the old vectors is unlikely to work with the new.
_MIN_MEAN_COSINE = 0.8

logger = logging.getLogger("relflow.embed")


@dataclass(frozen=True, eq=False)
class Start:
    path: Path
    ids: pa.Array
    vectors: np.ndarray  # (tokens, dim)

    @classmethod
    def read(cls, path: Path, dim: int) -> Self:
        ids, vectors = read_snapshot(path)
        ids = ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids
        if vectors.shape[1] != dim:
            raise rf.DataError(
                f"The vectors of {path} have {vectors.shape[1]} dimensions, and this run has {dim}. "
                f"Set params.compute.embed_dim to {vectors.shape[1]}."
            )
        if pc.count_distinct(ids).as_py() != len(ids):
            raise rf.DataError(f"{path} has a token twice, or a vector without one. {_REMEDY}")
        if not np.isfinite(vectors).all():
            raise rf.DataError(f"Some vectors of {path} are not finite. {_REMEDY}")
        return cls(path, ids, vectors)

    def tokens(self, like: pa.DataType) -> pa.Array:
        """The ids in the type of the new ones. Numbers never become text, or the reverse: 007 is not 7."""
        problem = f"The tokens of {self.path} are {self.ids.type}, and this run's are {like}"
        remedy = "Cast the ids of the pairs and the counts to the snapshot's type."
        if pa.types.is_integer(self.ids.type) != pa.types.is_integer(like) or pa.types.is_floating(self.ids.type):
            raise rf.DataError(f"{problem}. {remedy}")
        try:
            return self.ids.cast(like)
        except pa.ArrowException as error:
            raise rf.DataError(f"{problem}, which cannot hold them all. {remedy}") from error

    def fill(self, table: Table, vocabulary: Vocabulary) -> None:
        """Give old tokens their vectors. New ones move from around zero to around the old ones' mean."""
        dim, rows = self.vectors.shape[1], self._rows(vocabulary)
        table[:, :dim] += self.vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        table[rows, :dim] = self.vectors
        if not vocabulary.counts[rows].any():
            logger.warning(
                f"No token of {self.path} occurs in the new counts, so nothing ties the new vectors to the old. "
                f"Its tokens look like {self.ids[:3].to_pylist()}, and the new like {vocabulary.ids[:3].to_pylist()}."
            )

    def compare(self, vectors: np.ndarray, vocabulary: Vocabulary) -> float:
        """The mean cosine of the old tokens' trained vectors with those that they had."""
        old, new = self.vectors, vectors[self._rows(vocabulary)]
        lengths = np.sqrt(np.einsum("ij,ij->i", old, old), dtype=np.float64) * np.sqrt(np.einsum("ij,ij->i", new, new))
        cosine = float(np.mean(np.einsum("ij,ij->i", old, new) / np.maximum(lengths, 1e-30)))
        if cosine < _MIN_MEAN_COSINE:
            logger.warning(
                f"The update moved the old tokens far: their mean cosine with {self.path} is {cosine:.2f}. Lower "
                "params.compute.embed_update_learning_rate, and start from vectors that were trained with the same "
                "embed_score_offset and embed_negative_power, and not normalised."
            )
        return cosine

    def _rows(self, vocabulary: Vocabulary) -> np.ndarray:
        return vocabulary.rows(self.tokens(vocabulary.ids.type))
