"""Breadth-first search on a graph that is given as an array of successors."""

import numpy as np

_MIN_VECTORIZED_FRONTIER = 64  # edges; below this, NumPy's call overhead dominates


def compute_distances(successors: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the number of edges from the nearest source to each node, [S]; −1 if it is unreachable.

    successors: [S, M], where a node's own index stands for no edge; sources: node indices.
    """
    distances = np.full(len(successors), -1)
    distances[sources] = 0
    scalar_distances = distances.data
    frontier, distance = sources.tolist(), 0
    while len(frontier):
        distance += 1
        if len(frontier) * successors.shape[1] >= _MIN_VECTORIZED_FRONTIER:
            neighbors = successors[frontier].ravel()
            frontier = sort_unique(neighbors[distances[neighbors] < 0])
            distances[frontier] = distance
            continue
        next_frontier = []
        for node in frontier:
            for neighbor in successors[node].tolist():
                if scalar_distances[neighbor] < 0:
                    scalar_distances[neighbor] = distance
                    next_frontier.append(neighbor)
        frontier = next_frontier
    return distances


def sort_unique(indices: np.ndarray) -> np.ndarray:
    """Like `np.unique`, whose hash table is several times slower on indices."""
    indices = np.sort(indices)
    return np.concatenate([indices[:1], indices[1:][indices[1:] != indices[:-1]]])
