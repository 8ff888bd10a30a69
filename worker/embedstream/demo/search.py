"""Nearest neighbours by cosine, the plain way."""

from collections.abc import Sequence

import numpy as np

from embedstream.engine.jobs import Vectors


def nearest(
    queries: Sequence[Vectors], vectors: Sequence[Vectors], count: int
) -> list[list[tuple[int, float]]]:
    """For each query, the index and the similarity of its closest vectors, best first."""
    scores = _unit_rows(queries) @ _unit_rows(vectors).T  # [queries, vectors]
    return [[(int(index), float(row[index])) for index in np.argsort(-row)[:count]] for row in scores]


def _unit_rows(vectors: Sequence[Vectors]) -> Vectors:
    matrix = np.stack(vectors)
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    return matrix
