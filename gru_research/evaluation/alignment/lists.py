"""Unordered lists: one-to-one matching among each sentence's nearest neighbours."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from gru_research.evaluation.alignment.bags import Bags, cosine_vectors
from gru_research.evaluation.alignment.beads import Scorer, pair_links, pair_scores

FEWEST_NEIGHBOURS, MOST_NEIGHBOURS, CANDIDATES = 5, 20, 60_000
MATCHING_BUDGET = 4e8
BATCH_CELLS = 4_000_000
LOOKS, SETTLINGS = 3, 4
USUAL_RIVAL = 2.0  # A runner-up earns this much by being the best of many, which the threshold already allows for.


def match_lists(bags: Bags, scorer: Scorer, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The links of the matching whose scores exceed the threshold by most in total, and those scores."""
    shape = bags.source.shape[0], bags.target.shape[0]
    pairs, cosines = _neighbours(bags, np.arange(shape[0]), np.arange(shape[1]))
    chosen = best_matching(pairs, cosines, shape)
    chosen = chosen[np.argsort(cosines[chosen])[len(chosen) // 2 :]]
    for look in range(LOOKS):
        scorer.learn_content(pair_links(*pairs[chosen].T))
        if look:
            # A sentence whose neighbours have all been taken looks again among those left.
            spare = [np.setdiff1d(np.arange(size), side) for size, side in zip(shape, pairs[chosen].T, strict=True)]
            pairs = np.unique(np.vstack([pairs, _neighbours(bags, *spare)[0]]), axis=0)
        scores = pair_scores(scorer, *pairs.T)
        if threshold is None:
            margins = scores - scorer.rivalry * (_rivals(bags, pairs, scores) - USUAL_RIVAL)
            chosen = _settle(pairs, margins, scorer, shape, len(chosen))
        else:
            chosen = best_matching(pairs, scores - threshold, shape)
    return pair_links(*pairs[chosen].T), scores[chosen]


def _settle(pairs: np.ndarray, scores: np.ndarray, scorer: Scorer, shape: tuple[int, int], matched: int) -> np.ndarray:
    """Matches with a threshold that follows the odds against two of the sentences left over belonging together.

    So it is lenient when nearly every sentence has a partner, and strict when few do. `matched`, the first guess,
    must not be too high: a lenient threshold would match everything, and so confirm itself.
    """
    for _ in range(SETTLINGS):
        odds = (shape[0] - matched + 1) * (shape[1] - matched + 1) / (matched + 1)
        chosen = best_matching(pairs, scores - scorer.threshold(odds), shape)
        matched = len(chosen)
    return chosen


def _rivals(bags: Bags, pairs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each pair, the mean score of its two sentences' runners-up, which shows what the topic alone can earn."""
    rivals = np.zeros(len(pairs))
    order = np.argsort(-scores)
    for ours, theirs, other in (*pairs.T, bags.target), (*pairs.T[::-1], bags.source):
        # Copies of the best candidate are no rivals to it. They are the rows with an equal random projection.
        wording = (other @ np.random.default_rng(0).random(other.shape[1]))[theirs]
        _, firsts, owners = np.unique(ours[order], return_index=True, return_inverse=True)
        differs = ~np.isclose(wording[order], wording[order][firsts][owners], rtol=1e-9)
        runner_up = np.zeros(len(firsts))
        np.maximum.at(runner_up, owners[differs], scores[order][differs])
        rivals[order] += runner_up[owners] / 2
    return rivals


def best_matching(pairs: np.ndarray, gains: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Which of the distinct `pairs` to take for the greatest total gain, with no sentence in two."""
    rows, columns = shape
    useful = np.flatnonzero(gains > 0)
    # Each row may take a private column and so stay unmatched. The solver can cycle on fractional weights.
    weights = np.append(np.ceil(gains[useful] * 1e4 / gains.max(initial=1e-9)), np.zeros(rows)) + 1
    ends = np.vstack([pairs[useful], np.arange(rows)[:, None] + [0, columns]]).astype(np.int32)
    graph = sparse.csr_array((weights, tuple(ends.T)), shape=(rows, columns + rows))
    partners = min_weight_full_bipartite_matching(graph, maximize=True)[1]
    return useful[partners[pairs[useful, 0]] == pairs[useful, 1]]


def _neighbours(bags: Bags, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs in which either sentence is among the nearest to the other, and their cosines."""
    if not len(rows) or not len(columns):
        return np.empty((0, 2), int), np.empty(0)
    source, target = cosine_vectors(bags.source[rows], bags.target[columns], MATCHING_BUDGET)
    forward, backward = _nearest(source, target), _nearest(target, source)
    cosines = forward.maximum(backward.T).tocoo()
    return np.stack([rows[cosines.row], columns[cosines.col]], axis=1), cosines.data


def _nearest(queries: sparse.csr_array, keys: sparse.csr_array) -> sparse.csr_array:
    count = int(np.clip(CANDIDATES // queries.shape[0], FEWEST_NEIGHBOURS, MOST_NEIGHBOURS))
    by_term, step, parts = keys.T.tocsr(), BATCH_CELLS // keys.shape[0] + 1, []
    # Slight noise spreads copies of one sentence over all the copies of its partner.
    rng = np.random.default_rng(0)
    for start in range(0, queries.shape[0], step):
        cosines = queries[start : start + step] @ by_term
        cosines.data *= 1 + 1e-3 * rng.random(cosines.nnz, np.float32)
        dense, rows = cosines.toarray(), np.arange(cosines.shape[0])
        best, values = np.empty((count, len(rows)), int), np.empty((count, len(rows)))
        for rank in range(count):
            best[rank] = dense.argmax(axis=1)
            values[rank], dense[rows, best[rank]] = dense[rows, best[rank]], 0
        parts.append(sparse.csr_array((values.ravel(), (np.tile(rows, count), best.ravel())), shape=cosines.shape))
    return sparse.vstack(parts, format="csr")
