"""BLEU and chrF of several systems: intervals, paired significance, and scores by sentence and by length."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric
from sacrebleu.significance import _compute_p_value, estimate_ci

from gru_research.core.arguments import Sentence, checked
from gru_research.core.errors import UserError
from gru_research.evaluation.bleu import Bleu, bleu_metric, check_parallel, choose_tokenizer, warn_if_tokenised

RESAMPLES = 1000
SEED = 12345  # sacreBLEU's, so that its command line prints the same intervals and p-values.
LENGTH_EDGES = 0, 10, 20, 30, 40, 50
_BATCH = 1000


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A corpus score, half the width of its 95% interval, and its p-value against the first system."""

    score: float
    interval: float
    p_value: float | None
    signature: str


@dataclasses.dataclass(frozen=True)
class LengthBucket:
    """The sentences whose source has from `shortest` to `longest` tokens."""

    shortest: int
    longest: int
    sentences: int
    bleu: float


class Comparison:
    """Systems scored against the same references.

    sacreBLEU counts each sentence's matches once, and every figure is its formula on a sum of those counts. Its own
    bootstrap would count them again and hold all resamples at once, which takes 7 GB for 100,000 sentences.
    """

    @checked
    def __init__(
        self,
        systems: Sequence[Sequence[Sentence]],
        references: Sequence[Sequence[Sentence]],
        tokenize: str | None = None,
    ) -> None:
        if not systems:
            raise UserError("systems must hold at least one list of translations.")
        for hypotheses in systems:
            check_parallel(hypotheses, references)
        tokenize = tokenize or choose_tokenizer(references)
        self._bleu = bleu_metric(tokenize)
        for hypotheses in systems:
            warn_if_tokenised(hypotheses, tokenize)
        self._metrics = {"bleu": self._bleu, "chrf": CHRF()}
        self._counts = {name: _count(metric, systems, references) for name, metric in self._metrics.items()}

    def bleu(self, system: int) -> Bleu:
        """Corpus BLEU with its parts."""
        return Bleu.of(self._bleu, self._bleu._compute_score_from_stats(self._counts["bleu"][system].sum(0).tolist()))

    def estimates(self, name: str) -> list[Estimate]:
        """`bleu` or `chrf` for each system, by Koehn's (2004) paired bootstrap."""
        metric, counts = self._metrics[name], self._counts[name]
        size, rng = counts.shape[1], np.random.default_rng(SEED)
        draws = (np.bincount(rng.choice(size, size), minlength=size) for _ in range(RESAMPLES))
        resampled = np.array([_scores(metric, draw @ counts) for draw in draws]).T
        scores, estimates = _scores(metric, counts.sum(axis=1)), []
        for system, (score, samples) in enumerate(zip(scores, resampled, strict=True)):
            spread, difference = np.abs(samples - resampled[0]), abs(score - scores[0])
            # sacreBLEU's test would call a system significantly different from a copy of itself.
            p_value = _compute_p_value(spread - spread.mean(), difference) if difference else 1.0
            interval = float(estimate_ci(samples)[1])
            estimates.append(Estimate(score, interval, p_value if system else None, str(metric.get_signature())))
        return estimates

    def by_sentence(self, name: str, system: int) -> list[float]:
        """Sentence `bleu` or `chrf` for each line."""
        metric = BLEU(effective_order=True) if name == "bleu" else self._metrics[name]
        return _scores(metric, self._counts[name][system])

    def by_length(self, system: int, sources: Sequence[str]) -> list[LengthBucket]:
        """Corpus BLEU for each range of source length that has sentences."""
        tokenizer = bleu_metric(choose_tokenizer([sources])).tokenizer
        lengths = np.array([len(tokenizer(line).split()) for line in sources])
        buckets = []
        for low, high in itertools.pairwise([*LENGTH_EDGES, int(lengths.max()) + 1]):
            if (inside := (low <= lengths) & (lengths < high)).any():
                (bleu,) = _scores(self._bleu, self._counts["bleu"][system, inside].sum(axis=0, keepdims=True))
                buckets.append(LengthBucket(low, high - 1, int(inside.sum()), bleu))
        return buckets


def _count(metric: Metric, systems: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> np.ndarray:
    """`[system, sentence, statistic]`, in batches because a reference's n-grams take far more room than its text."""
    batches = []
    for start in range(0, len(references[0]), _BATCH):
        batch = slice(start, start + _BATCH)
        metric._ref_cache = metric._cache_references([lines[batch] for lines in references])
        batches.append(np.array([metric._extract_corpus_statistics(lines[batch], None) for lines in systems]))
    return np.concatenate(batches, axis=1)


def _scores(metric: Metric, counts: np.ndarray) -> list[float]:
    return [metric._compute_score_from_stats(row).score for row in counts.tolist()]
