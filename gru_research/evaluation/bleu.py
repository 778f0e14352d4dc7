"""Corpus BLEU from sacreBLEU, with a tokeniser that fits the references."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Self

from sacrebleu.metrics import BLEU, BLEUScore

from gru_research.core.arguments import Sentence, checked
from gru_research.core.errors import UserError, unknown
from gru_research.evaluation.marks import REMOVED, SUBWORDS, Marks, is_common, kinds_in, remove, to_score

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3041-\u30ff\uff66-\uff9f"
SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
UNSPACED = HAN + KANA + SOUTHEAST_ASIAN

_log = logging.getLogger(__name__)
_PACKAGES = {"ja-mecab": "sacrebleu[ja]", "ko-mecab": "sacrebleu[ko]"}
_SAMPLE_LINES = 2000
_TOKENISED_LINES = 100  # From so many, sacreBLEU warns.


@dataclasses.dataclass(frozen=True)
class Bleu:
    """A BLEU score from 0 to 100, its parts, and the signature that says how to reproduce it."""

    score: float
    precisions: tuple[float, ...]
    brevity_penalty: float
    hypothesis_length: int
    reference_length: int
    signature: str

    @classmethod
    def of(cls, metric: BLEU, result: BLEUScore) -> Self:
        """From sacreBLEU's metric and one of its results."""
        signature = str(metric.get_signature())
        return cls(result.score, tuple(result.precisions), result.bp, result.sys_len, result.ref_len, signature)

    def __str__(self) -> str:
        precisions = "/".join(f"{precision:.1f}" for precision in self.precisions)
        return f"BLEU {self.score:.2f} (precisions {precisions}, brevity penalty {self.brevity_penalty:.3f})"


def choose_tokenizer(references: Sequence[Sequence[str]]) -> str:
    """`zh` for Chinese, `char` for Japanese and other scripts without spaces (it needs no dictionary), else `13a`."""
    text = " ".join(line for lines in references for line in lines[:: len(lines) // _SAMPLE_LINES + 1])
    han, others = (len(re.findall(f"[{script}]", text)) for script in (HAN, KANA + SOUTHEAST_ASIAN))
    words = len(re.findall(f"[^\\W\\d{UNSPACED}]+", text))
    if han + others <= words:
        return "13a"
    # Chinese quotes the odd Japanese name, whereas even the most formal Japanese is over a tenth kana.
    return "char" if others > 0.1 * han else "zh"


def bleu_metric(tokenize: str) -> BLEU:
    """sacreBLEU's corpus metric, less the warning that `warn_if_tokenised` gives once."""
    if tokenize not in BLEU.TOKENIZERS:
        raise unknown("tokeniser", tokenize, BLEU.TOKENIZERS)
    try:
        return BLEU(tokenize=tokenize, force=True)
    except (ImportError, RuntimeError) as error:
        package = _PACKAGES.get(tokenize, "sentencepiece")
        raise UserError(f"The tokeniser {tokenize} needs another package: pip install '{package}'.") from error
    except OSError as error:
        raise UserError(f"The tokeniser {tokenize} could not fetch its model: {error}") from error


def warn_if_tokenised(hypotheses: Sequence[str], tokenize: str) -> None:
    """Gives sacreBLEU's warning, and ours for a text too short for it, if `13a` is to tokenise text a second time."""
    tokenised = [line for line in hypotheses if line.endswith(" .")] if tokenize == "13a" else []
    if len(tokenised) >= _TOKENISED_LINES:
        BLEU().corpus_score(tokenised[:_TOKENISED_LINES], [tokenised[:_TOKENISED_LINES]])
    if len(tokenised) >= min(_TOKENISED_LINES, len(hypotheses) / 2):
        _log.warning(
            f"{len(tokenised):,} translations end in a tokenized period (' .'), so this BLEU does not compare with "
            "others under 13a. Detokenize them, or score tokens with --tokenize=none (decode.bleu_tokenize in a run)."
        )


def check_parallel(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    """Refuses blank references, and lists of unequal length, which sacreBLEU would cut to the shortest."""
    if not references:
        raise UserError("references must hold at least one list of sentences.")
    for lines in references:
        if len(lines) != len(hypotheses):
            raise UserError(f"There are {len(hypotheses)} translations but {len(lines)} references.")
    if not hypotheses:
        raise UserError("There are no sentences to score.")
    for number, lines in enumerate(references):
        if not any(lines):
            raise UserError(f"references[{number}] has no text.")


@checked
def corpus_bleu(
    hypotheses: Sequence[Sentence],
    references: Sequence[Sequence[Sentence]],
    tokenize: str | None = None,
    marks: Marks = "refuse",
) -> Bleu:
    """BLEU (Papineni et al. 2002) of a corpus. Sentences are cleaned as the lines of a file are.

    Args:
        hypotheses: The translations.
        references: One list for each set of references, line by line with `hypotheses`.
        tokenize: A sacreBLEU tokeniser, such as `13a`, `zh` or `none`. By default it follows the references' script.
        marks: What to do with text that has subword marks such as `@@`, or markup: "refuse", "remove" or "keep" them.

    >>> round(corpus_bleu(["a cat sat on the mat"], [["a cat sat on a mat"]]).score, 1)
    53.7
    """
    check_parallel(hypotheses, references)
    hypotheses = to_score(hypotheses, "hypotheses", marks)
    references = [to_score(lines, f"references[{number}]", marks) for number, lines in enumerate(references)]
    tokenize = tokenize or choose_tokenizer(references)
    warn_if_tokenised(hypotheses, tokenize)
    return _bleu(hypotheses, references, tokenize)


def run_bleu(hypotheses: Sequence[str], references: Sequence[str], tokenize: str, *, literal: bool, warn: bool) -> Bleu:
    """The BLEU of a run. If its corpus came cut into subwords, they are joined first, unless it is `literal`."""
    found = {} if literal else kinds_in(references, SUBWORDS)
    kinds = [kind for kind, indices in found.items() if is_common(indices, references)]
    hypotheses, references = remove(kinds, hypotheses), remove(kinds, references)
    check_parallel(hypotheses, [references])
    tokenize = tokenize or choose_tokenizer([references])
    if warn:
        warn_if_tokenised(hypotheses, tokenize)
    bleu = _bleu(hypotheses, [references], tokenize)
    return dataclasses.replace(bleu, signature=bleu.signature + REMOVED) if kinds else bleu


def _bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenize: str) -> Bleu:
    metric = bleu_metric(tokenize)
    return Bleu.of(metric, metric.corpus_score(list(hypotheses), [list(lines) for lines in references]))
