"""Documents in order: a rough chain of anchors from coarse to fine, then beads in a band around it."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from gru_research.evaluation.alignment.bags import Bags, cosine_vectors
from gru_research.evaluation.alignment.beads import SHAPES, Gaps, Scorer, joined, pair_links
from gru_research.evaluation.alignment.path import Band, band_around, best_path

WHOLE_CELLS, WHOLE_PRODUCTS = 1_000_000, 3e8  # The coarsest level compares every block with every other.
ZOOM = 8  # Each level's blocks are this many times smaller.
# A short document can afford a wide band, in sentences on each side of its anchors.
NARROW, WIDE, BAND_CELLS = 6, 40, 20_000
LONG, OPENING = 20_000, 4_000


def align_documents(bags: Bags, scorer: Scorer, paragraphs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The links of the best path, and their scores. No link joins sentences of different `paragraphs` on a side."""
    rows, columns = bags.source.shape[0], bags.target.shape[0]
    points, weights = anchors(bags)
    scorer.learn_content(pair_links(*points[np.argsort(weights)[len(points) // 2 :]].T))
    margin = int(np.clip(BAND_CELLS // rows, NARROW, WIDE))

    def within_paragraphs(source_stops: np.ndarray, target_stops: np.ndarray) -> np.ndarray:
        ours = _crosses(paragraphs[0], SHAPES[:, 0], source_stops)
        theirs = _crosses(paragraphs[1], SHAPES[:, 1], target_stops)
        return np.where(ours[:, :, None] | theirs[:, None], -np.inf, scorer.groups(source_stops, target_stops))

    groups = within_paragraphs if any(side[0] != side[-1] for side in paragraphs) else scorer.groups

    def search(band: Band) -> tuple[np.ndarray, np.ndarray]:
        return best_path(groups, SHAPES, scorer.gaps, band)

    band = band_around(points, rows, columns, margin)
    if rows > LONG:
        # So many anchors teach the words well enough, and the opening shows the rest: one full pass will do.
        scorer.learn_order(search(Band(band.low[:OPENING], band.high[:OPENING]))[0])
        return search(band)
    links, scores = search(band)
    for _ in range(scorer.rounds):
        scorer.learn_content(links)
        scorer.learn_order(links)
        links, scores = search(band_around(links[:, ::2], rows, columns, max(margin // 3, NARROW)))
    return links, scores


def _crosses(paragraphs: np.ndarray, sizes: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`[size, stop]`: whether so many sentences up to that stop lie in more than one paragraph."""
    return paragraphs.take(stops - sizes[:, None], mode="clip") != paragraphs.take(stops - 1, mode="clip")


def anchors(bags: Bags) -> tuple[np.ndarray, np.ndarray]:
    """A rising chain of similar sentence pairs, and how similar each is.

    Blocks of sentences are chained first, and smaller blocks only near that chain, so the time is linear however long
    a stretch one document lacks.
    """
    source, target = bags.source_stems, bags.target_stems
    rows, columns = source.shape[0], target.shape[0]
    size = int(np.ceil(np.sqrt(rows * columns / WHOLE_CELLS)))
    points, margin = np.empty((0, 2), int), rows + columns
    while True:
        # A target window is two blocks wide, so that one of them holds a source block wherever it begins.
        ours, theirs = _blocks(source, size, size), _blocks(target, size, 2 * size - 1)
        band = band_around(points // size, ours.shape[0], theirs.shape[0], margin // size + 1)
        vectors = cosine_vectors(ours, theirs, np.inf if len(points) else WHOLE_PRODUCTS)
        links, weights = _chain(*vectors, band)
        if size > 1 and len(links) and not len(points):
            # Where passages recur, the chain must match the most blocks, not the copies that happen to fit best.
            links, weights = _chain(*vectors, band, enough=np.quantile(weights, 0.25))
        points, margin = links[:, ::2] * size, 3 * size
        if size == 1:
            return points, weights
        size = -(-size // ZOOM)


def _blocks(bags: sparse.csr_array, step: int, width: int) -> sparse.csr_array:
    starts = np.arange(0, bags.shape[0], step)
    return joined(bags, starts, np.minimum(starts + width, bags.shape[0]))


def _chain(
    source: sparse.csr_array, target: sparse.csr_array, band: Band, enough: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    def cosines(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        tile = (source[(rows - 1).clip(0)] @ target[(columns - 1).clip(0)].T).toarray()
        # Squaring lets one true match outweigh several by chance; the offset keeps empty matches out.
        return np.minimum(tile[None] ** 2 - 1e-4, enough)

    return best_path(cosines, np.array([(1, 1)]), Gaps(), band)
