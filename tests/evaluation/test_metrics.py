import csv
import importlib.util
import math
from collections import Counter

import numpy as np
import pytest
import sacrebleu
from sacrebleu.significance import PairedTest

from gru_research.core.errors import UserError
from gru_research.core.text import read_parallel
from gru_research.evaluation.bleu import choose_tokenizer, corpus_bleu, run_bleu
from gru_research.evaluation.comparison import Comparison
from gru_research.evaluation.retrieval import retrieval
from gru_research.evaluation.terms import words


def test_bleu_by_hand():
    bleu = corpus_bleu(["a b c d e"], [["a b c d x y"]], "none")
    assert bleu.precisions == pytest.approx([80, 75, 200 / 3, 50])
    assert bleu.score == pytest.approx(100 * math.exp(1 - 6 / 5) * (1 / 5) ** 0.25)
    assert "tok:none" in bleu.signature


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("The temple (金閣寺) stands in the north of Kyoto.", "13a"),
        ("我用 iPhone 给妈妈打电话。", "zh"),
        ("金閣寺は京都の北にある。", "char"),
        ("ฉันชอบอ่านหนังสือ", "char"),
        ("나는 책을 읽는다.", "13a"),
        ("", "13a"),
    ],
)
def test_tokenizer_follows_the_references(reference, tokenizer):
    assert choose_tokenizer([[reference]]) == tokenizer


def test_tokenised_text_gets_sacrebleus_warning_only_under_13a(caplog):
    lines = ["a dog runs ."] * 150
    corpus_bleu(lines, [lines], "none")
    assert not caplog.records
    corpus_bleu(lines, [lines])
    assert caplog.text.count("forgot to detokenize") == 1


@pytest.mark.parametrize(
    "marked",
    [
        "an un@@ like@@ ly story , told twi@@ ce",
        "▁an ▁un like ly ▁story ▁, ▁told ▁twi ce",
        "an un ##like ##ly story , told twi ##ce",
        "an un￭ like ￭ly story , told twi ￭ce",
        'an <g id="1">unlikely</g> story ,<br/>told twice </s>',
    ],
)
def test_marks_are_refused_removed_or_kept(marked):
    plain = "an unlikely story , told twice"
    for hypothesis, reference in ((marked, plain), (plain, marked)):
        with pytest.raises(UserError, match="marks=remove"):
            corpus_bleu([hypothesis], [[reference]])
        assert corpus_bleu([hypothesis], [[reference]], marks="remove").score == pytest.approx(100)
        assert corpus_bleu([hypothesis], [[reference]], marks="keep").score < 60


def test_what_only_looks_like_a_mark_is_text(caplog):
    lines = ["an <unk> is a word", "if a<b and c>d", "mail @@ or a @-@ b", "## a title", "press <Enter> now"]
    assert corpus_bleu(lines, [lines]).score == pytest.approx(100) and not caplog.records
    assert corpus_bleu([*lines * 10, "one sli@@ p"], [[*lines * 10, "one slip"]]).score < 100
    assert "@@ in 1 of 51 lines" in caplog.text


def test_a_run_on_subwords_is_scored_on_words():
    hypotheses, references = ["the cor@@ ner ca@@ fé op@@ ens at six"], ["the cor@@ ner ca@@ fé op@@ ens at ten"]
    words = corpus_bleu(["the corner café opens at six"], [["the corner café opens at ten"]])
    found, literal = (run_bleu(hypotheses, references, "", literal=x, warn=False) for x in (False, True))
    assert found.score == words.score < literal.score and found.signature.endswith("marks:removed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], [["a"]]), "2 translations but 1"),
        ((["a"], ["a"]), r"references\[0\] must be a list"),
        (([], [[]]), "no sentences"),
        ((["a"], [["a"]], "13b"), "Unknown tokeniser"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(UserError, match=message):
        corpus_bleu(*arguments)


@pytest.mark.skipif(importlib.util.find_spec("MeCab") is not None, reason="MeCab is installed")
def test_missing_tokenizer_names_its_package():
    with pytest.raises(UserError, match=r"sacrebleu\[ja\]"):
        corpus_bleu(["a"], [["a"]], "ja-mecab")


def test_official_wmt22_scores(shared_data):
    folder = shared_data / "wmt22"
    with open(folder / "official-bleu.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        pair, letters = row["pair"], row["metric"].removeprefix("bleu-").replace("all", "AB")
        names = [f"hyp.{row['system']}", *(f"ref.{letter}" for letter in letters)]
        hypotheses, *references = read_parallel([folder / f"{pair}.{name}.{pair[3:]}" for name in names])
        assert corpus_bleu(hypotheses, references).score == pytest.approx(float(row["score"]), abs=1e-6)


def test_intervals_and_p_values_are_sacrebleus(parallel, monkeypatch):
    monkeypatch.setattr("gru_research.evaluation.comparison._BATCH", 16)
    _, first, target = parallel(41)
    second = [line.rpartition(" ")[0] if k % 3 else target[k] * (k % 4 == 0) or line for k, line in enumerate(first)]
    references = [target, parallel(41, noise=0.5)[1]]
    metrics = {"BLEU": sacrebleu.BLEU(), "chrF2": sacrebleu.CHRF()}
    _, expected = PairedTest([("a", first), ("b", second)], metrics, references, "bs")()
    comparison = Comparison([first, second, first], references)
    for name, theirs in zip(("bleu", "chrf"), metrics, strict=True):
        *estimates, copy = comparison.estimates(name)
        for ours, result in zip(estimates, expected[theirs], strict=True):
            assert (ours.score, ours.interval) == pytest.approx((result.score, result.ci), rel=1e-4)
            assert ours.p_value == pytest.approx(result.p_value)
        assert copy.p_value == 1
    assert comparison.bleu(1) == corpus_bleu(second, references)


def test_scores_by_sentence_and_by_length(parallel):
    source, hypotheses, target = parallel(40)
    hypotheses[:2] = "", target[1].split()[0]
    comparison = Comparison([hypotheses], [target])
    for name, score in ("bleu", sacrebleu.sentence_bleu), ("chrf", sacrebleu.sentence_chrf):
        expected = [score(ours, [theirs]).score for ours, theirs in zip(hypotheses, target, strict=True)]
        assert comparison.by_sentence(name, 0) == pytest.approx(expected)
    buckets = comparison.by_length(0, source)
    assert sum(bucket.sentences for bucket in buckets) == 40
    for bucket in buckets:
        lines = [k for k, line in enumerate(source) if bucket.shortest <= len(line.split()) <= bucket.longest]
        expected = sacrebleu.corpus_bleu([hypotheses[k] for k in lines], [[target[k] for k in lines]])
        assert bucket.bleu == pytest.approx(expected.score)


def test_retrieval_equals_a_plain_loop(parallel):
    _, queries, target = parallel(60, noise=0.8)
    documents = [Counter(line.split()) for line in target]

    def vector(counts):
        return {word: n * (1 + math.log(61 / (1 + sum(word in d for d in documents)))) for word, n in counts.items()}

    vectors, ranks = [vector(document) for document in documents], []
    for line, query in enumerate(vector(Counter(query.split())) for query in queries):
        scores = [sum(x * query.get(word, 0) for word, x in d.items()) / math.hypot(*d.values()) for d in vectors]
        ranks.append(sum(score >= scores[line] for score in scores) if scores[line] else math.inf)
    result, ranks = retrieval(queries, [target]), np.array(ranks)
    assert 0 < result.recall_at_1 == np.mean(ranks == 1) < result.recall_at_10 == np.mean(ranks <= 10)
    assert result.mean_reciprocal_rank == pytest.approx(np.mean(1 / ranks))


def test_retrieval_rewards_no_blank_and_punishes_no_copy():
    references = ["thank you", "thank you", "", "我爱你", "他在读书"]
    assert retrieval(references, [references]).recall_at_1 == 1
    assert retrieval([""] * 5, [references]).recall_at_10 == 0


def test_words_in_several_scripts():
    assert words("Élan: １,000 « Straße »") == ["elan", ":", "1000", '"', "strasse", '"']
    assert words("读书。") == ["读", "书", ".", "读书"]
    assert words("हिन्दी भाषा") == ["हिन्दी", "भाषा"]
