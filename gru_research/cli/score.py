"""Scores translations against references: BLEU and chrF from sacreBLEU, with 95% intervals.

Each further system is tested against the first by a paired bootstrap.

    gru-research score --hypotheses=gru.de,lstm.de --references=test.de
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from absl import flags as absl_flags

from gru_research.core.errors import UserError
from gru_research.core.output import text_output
from gru_research.core.text import BOUNDARY, STDIO
from gru_research.evaluation.inputs import check_lines, check_paths
from gru_research.evaluation.marks import REMOVED, Marks, to_score
from gru_research.formats.lines import Text, file_of, line_up, read_text

METRICS = {"bleu": "BLEU", "chrf": "chrF"}


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_list("hypotheses", None, "A file of translations for each system.", flag_values=flags)
    absl_flags.DEFINE_list("references", None, "One or more files of references.", flag_values=flags)
    absl_flags.DEFINE_string(
        "tokenize",
        None,
        "A sacreBLEU tokeniser: 13a, zh, char, intl, none, ja-mecab and others. By default it suits the references.",
        flag_values=flags,
    )
    absl_flags.DEFINE_integer(
        "num_refs", 1, "How many references each line joins with tabs.", lower_bound=1, flag_values=flags
    )
    absl_flags.DEFINE_enum(
        "marks", "refuse", get_args(Marks), "For text with subword marks such as @@, or with tags.", flag_values=flags
    )
    absl_flags.DEFINE_string("source", None, "The source sentences; adds BLEU by their length.", flag_values=flags)
    absl_flags.DEFINE_bool("sentences", False, "Score each sentence too.", flag_values=flags)
    absl_flags.DEFINE_bool("retrieval", False, "Look for each translation's reference by search.", flag_values=flags)
    absl_flags.DEFINE_bool("json", False, "Print JSON.", flag_values=flags)
    absl_flags.DEFINE_string("output", STDIO, "Where to write.", flag_values=flags)
    absl_flags.DEFINE_string("encoding", "utf-8", "The encoding of the files, such as gbk.", flag_values=flags)


def uses_jax(flags: absl_flags.FlagValues) -> bool:
    return False


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not flags.hypotheses or not flags.references:
        raise UserError("score needs --hypotheses=FILE and --references=FILE.")
    paths = [*flags.hypotheses, *flags.references, *filter(None, [flags.source])]
    check_paths(paths)
    systems, references, source = _read(flags)
    with text_output(flags.output, map(file_of, paths)) as output:
        results = _results(flags, systems, references, source)
        if flags.json:
            json.dump(results[0] if len(results) == 1 else {"systems": results}, output, indent=2, ensure_ascii=False)
            output.write("\n")
        else:
            output.writelines(f"{line}\n" for line in _report(results))


def _read(flags: absl_flags.FlagValues) -> tuple[list[Sequence[str]], list[Sequence[str]], Sequence[str]]:
    """The lines of each system, of each reference and of the source, if that is given."""
    systems = [read_text(path, "hypothesis", flags.encoding, joined=1) for path in flags.hypotheses]
    references = [read_text(path, "target", flags.encoding, joined=flags.num_refs) for path in flags.references]
    source = [read_text(flags.source, "source", flags.encoding)] if flags.source else []
    texts = line_up([*systems, *references, *source], references[0])
    systems, references = texts[: len(systems)], texts[len(systems) : len(systems) + len(references)]
    is_sentence = [line != BOUNDARY for line in references[0].lines]

    def scored(texts: list[Text]) -> list[Sequence[str]]:
        versions = (
            (text.name, list(itertools.compress(lines, is_sentence))) for text in texts for lines in text.versions
        )
        return [to_score(lines, name, flags.marks) for name, lines in versions]

    for text in references:
        for lines in text.versions:
            check_lines(text.name, lines)
    return scored(systems), scored(references), list(itertools.compress(texts[-1].lines, is_sentence)) if source else []


def _results(
    flags: absl_flags.FlagValues, systems: list[Sequence[str]], references: list[Sequence[str]], source: Sequence[str]
) -> list[dict[str, Any]]:
    from gru_research.evaluation.comparison import Comparison

    results: list[dict[str, Any]] = [{"system": path} for path in flags.hypotheses]
    if flags.retrieval:
        from gru_research.evaluation.retrieval import retrieval

        for result, hypotheses in zip(results, systems, strict=True):
            result["retrieval"] = dataclasses.asdict(retrieval(hypotheses, references))
    comparison = Comparison(systems, references, flags.tokenize)
    for name in METRICS:
        for result, estimate in zip(results, comparison.estimates(name), strict=True):
            parts = dataclasses.asdict(estimate)
            result[name] = parts.pop("score")
            parts["signature"] += REMOVED if flags.marks == "remove" else ""
            result.update({f"{name}_{part}": value for part, value in parts.items()})
    for system, result in enumerate(results):
        bleu = dataclasses.asdict(comparison.bleu(system))
        result.update({part: value for part, value in bleu.items() if part not in ("score", "signature")})
        if flags.source:
            result["by_length"] = list(map(dataclasses.asdict, comparison.by_length(system, source)))
        if flags.sentences:
            result["sentences"] = {name: comparison.by_sentence(name, system) for name in METRICS}
    return results


def _report(results: list[dict[str, Any]]) -> Iterator[str]:
    for result in results:
        yield result["system"]
        for name, label in METRICS.items():
            p_value = result[f"{name}_p_value"]
            test = "" if p_value is None else f"  p = {p_value:.3f} against {results[0]['system']}"
            yield f"  {label} {result[name]:.2f} ± {result[f'{name}_interval']:.2f}{test}"
        yield (
            f"  n-gram precisions {'/'.join(f'{precision:.1f}' for precision in result['precisions'])}, "
            f"brevity penalty {result['brevity_penalty']:.3f} "
            f"({result['hypothesis_length']} tokens for {result['reference_length']})"
        )
        if "retrieval" in result:
            yield "  retrieval: recall@1 {:.3f}, recall@10 {:.3f}, MRR {:.3f}".format(*result["retrieval"].values())
        for bucket in result.get("by_length", []):
            yield "  source length {shortest}-{longest}: BLEU {bleu:.2f} over {sentences} sentences".format(**bucket)
    for name, label in METRICS.items():
        yield f"{label} signature: {results[0][f'{name}_signature']}"
    if "sentences" in results[0]:
        yield ""
        labels = (f"{label} {result['system']}" for result in results for label in METRICS.values())
        yield "\t".join(["line", *labels])
        columns = (result["sentences"][name] for result in results for name in METRICS)
        for number, scores in enumerate(zip(*columns, strict=True), 1):
            yield "\t".join([str(number), *(f"{score:.2f}" for score in scores)])
