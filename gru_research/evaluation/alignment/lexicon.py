"""Word correspondences learned from a first alignment."""

import numpy as np
from scipy import sparse, special

from gru_research.evaluation.alignment.bags import Bags
from gru_research.evaluation.alignment.beads import joined
from gru_research.evaluation.terms import scale_terms, sentence_frequency

MIN_TOGETHER = 3  # With fewer, a wrong bead would vouch for itself.
MIN_ASSOCIATION = 8.0  # In nats.
COUNTING_BUDGET = 2e7  # Beads are sampled so that counting pairs of stems takes about this many steps.


def correspondences(bags: Bags, links: np.ndarray) -> sparse.csr_array:
    """`[source stem, target stem]`: one where the two keep turning up in the same beads.

    Association is Dunning's (1993) log-likelihood ratio. A pair must reach half of the best that either stem has,
    which leaves out words that merely keep company with the true partner.
    """
    source = joined(bags.source_stems, links[:, 0], links[:, 1]).sign()
    target = joined(bags.target_stems, links[:, 2], links[:, 3]).sign()
    step = int(np.diff(source.indptr).astype(float) @ np.diff(target.indptr) // COUNTING_BUDGET) + 1
    source, target = source[::step], target[::step]
    ours, theirs, n = sentence_frequency(source), sentence_frequency(target), source.shape[0]
    together = (scale_terms(source, ours >= MIN_TOGETHER).T @ scale_terms(target, theirs >= MIN_TOGETHER)).tocoo()
    often = together.data >= MIN_TOGETHER
    rows, columns, both = together.row[often], together.col[often], together.data[often].astype(float)
    a, b = ours[rows], theirs[columns]
    table = [(both, a * b), (a - both, a * (n - b)), (b - both, (n - a) * b), (n - a - b + both, (n - a) * (n - b))]
    association = np.sign(both * n - a * b) * sum(special.rel_entr(seen, product / n) for seen, product in table)
    best_of_row, best_of_column = np.zeros((2, len(ours)))
    np.maximum.at(best_of_row, rows, association)
    np.maximum.at(best_of_column, columns, association)
    keep = association >= np.maximum(np.maximum(best_of_row[rows], best_of_column[columns]) / 2, MIN_ASSOCIATION)
    return sparse.csr_array((np.ones(keep.sum(), np.float32), (rows[keep], columns[keep])), shape=together.shape)
