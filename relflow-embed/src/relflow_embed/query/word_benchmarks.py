"""Word-similarity and analogy files, scored by the rules that published figures use."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.corpus.passages import read_text
from relflow_embed.query.cosines import Space, Vectors, nearest, unit

#: Only the commonest words take part, as in gensim's scores.
WORDS = 300_000


def _folded(word: str) -> str:
    return normalize("NFC", word).upper()


def _words(snapshot: Vectors) -> tuple[dict[str, int], NDArray[np.int64], NDArray[np.float32]]:
    """The first row of each word, whatever its case; that row for every row; and the unit vectors."""
    space = Space.of(snapshot)
    rows: dict[str, int] = {}
    firsts = [rows.setdefault(_folded(word), row) for row, word in enumerate(space.texts[:WORDS].to_pylist())]
    return rows, np.array(firsts), unit(space.vectors[:WORDS])


def _lines(path: str | PathLike[str]) -> Iterator[tuple[str, str]]:
    for number, line in enumerate("".join(read_text(Path(path))).split("\n"), 1):
        if (text := line.strip()).strip(",;") and not text.startswith("#"):
            yield f"{path}, line {number:,}", text


def _ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[inverse])


def _rated_pairs(path: str | PathLike[str]) -> Iterator[tuple[str, str, float]]:
    for number, (place, line) in enumerate(_lines(path)):
        cells = [cell.strip(' "') for cell in line.split(next((mark for mark in "\t;," if mark in line), None))]
        try:
            left, right, score = cells
            rating = float(np.asarray_chkfinite(float(score.replace(",", "."))))
        except ValueError:
            if not number and len(cells) == 3:  # a header
                continue
            raise rf.DataError(
                f"{place}: {line!r:.80} is not two words and a score. Separate the three by tabs, "
                "and start any other line with #."
            ) from None
        yield left, right, rating


def evaluate_similarity(snapshot: Vectors, path: str | PathLike[str]) -> dict[str, Any]:
    """How the cosines of pairs of words correlate with people's scores. Pairs with an unknown word are left out."""
    rated, (rows, _, units) = list(_rated_pairs(path)), _words(snapshot)
    pairs = np.array([[rows.get(_folded(word), -1) for word in each[:2]] for each in rated], int).reshape(-1, 2)
    known = (pairs >= 0).all(axis=1)
    scores = np.array([each[2] for each in rated])[known]
    cosines = (units[pairs[known, 0]] * units[pairs[known, 1]]).sum(axis=1)
    if len(np.unique(scores)) < 2 or len(np.unique(cosines)) < 2:
        raise rf.DataError(
            f"{path}: the snapshot knows {known.sum()} of its {len(rated)} pairs, and a correlation needs two that "
            "differ. Give a file in the snapshot's language."
        )
    return {
        "spearman": float(np.corrcoef(_ranks(scores), _ranks(cosines))[0, 1]),
        "pearson": float(np.corrcoef(scores, cosines)[0, 1]),
        "pairs": len(rated),
        "unknown_pairs": int((~known).sum()),
    }


def evaluate_analogies(snapshot: Vectors, path: str | PathLike[str]) -> dict[str, Any]:
    """The share of lines `a b c d` where d is the word nearest to b - a + c, those three aside.

    Lines with an unknown word are left out. A line that starts with a colon names a section.
    """
    section, sections, questions = "", [], []
    for place, line in _lines(path):
        if line.startswith(":"):
            section = line[1:].strip()
        elif len(words := line.split()) == 4:
            sections.append(section)
            questions.append(words)
        else:
            raise rf.DataError(f"{place}: {line!r:.80} is not four words. Write, say, man king woman queen.")
    rows, firsts, units = _words(snapshot)
    asked = np.array([[rows.get(_folded(word), -1) for word in each] for each in questions], int).reshape(-1, 4)
    known = (asked >= 0).all(axis=1)
    if not known.any():
        raise rf.DataError(
            f"{path}: the snapshot knows none of its {len(questions)} analogies. Give a file in its language."
        )
    asked, names = asked[known], np.array(sections)[known]
    # The nearest may be a word of the question in another case, so a few are needed if any word has two.
    top = 1 if len(rows) == len(firsts) else 5
    found = firsts[np.vstack([each for each, _ in nearest(units, asked[:, :3], top, (-1, 1, 1))])]  # (questions, top)
    fresh = (found[:, :, None] != asked[:, None, :3]).all(axis=2)
    right = fresh.any(axis=1) & (found[np.arange(len(found)), fresh.argmax(axis=1)] == asked[:, 3])
    return {
        "accuracy": float(right.mean()),
        "questions": len(questions),
        "unknown_questions": int((~known).sum()),
        "sections": {name: float(right[names == name].mean()) for name in dict.fromkeys(names.tolist()) if name},
    }
