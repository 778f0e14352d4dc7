"""Translates line by line, from standard input to standard output unless told otherwise.

gru-research translate --workdir=runs/a < source.txt
gru-research translate --workdir=runs/a,runs/b --input=source.txt --output=ensemble.txt
"""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any

from absl import flags as absl_flags

from gru_research.cli import options
from gru_research.core.errors import UserError
from gru_research.core.output import text_output
from gru_research.core.text import STDIO
from gru_research.formats.lines import Text, file_of, line_up, read_text

_log = logging.getLogger(__name__)
_CHUNK_LINES = 4096
_PAUSE_SECONDS = 0.02


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    on: dict[str, Any] = {"flag_values": flags}
    absl_flags.DEFINE_multi_string("workdir", None, "A run, a sweep's folder, or several joined by commas.", **on)
    absl_flags.DEFINE_string("input", STDIO, "The sentences to translate.", **on)
    absl_flags.DEFINE_string("output", STDIO, "Where the translations go.", **on)
    absl_flags.DEFINE_string("encoding", "utf-8", "The encoding of the files that are read.", **on)
    absl_flags.DEFINE_integer("beam_size", None, "1 is greedy; at most 256. Default: the run's.", **on)
    absl_flags.DEFINE_integer("batch_size", None, "Most sentences searched at once. Default: the run's.", **on)
    absl_flags.DEFINE_float("length_penalty", None, "Scores are divided by the length to this power.", **on)
    absl_flags.DEFINE_integer("n_best", 1, "Above 1, print N lines an input: index (from 0) TAB score TAB text.", **on)
    absl_flags.DEFINE_bool(
        "split_sentences", None, "Translate a line's sentences apart. Default: unless trained on paragraphs.", **on
    )
    absl_flags.DEFINE_enum("parameters", "best", ["best", "last", "averaged"], "Which of the run's to use.", **on)
    absl_flags.DEFINE_list("shortlist", None, "K,K': the K commonest words and K' translations a source word.", **on)
    absl_flags.DEFINE_string(
        "coverage", None, "References for --input: report how much of them --shortlist holds.", **on
    )
    absl_flags.DEFINE_string("dictionary", None, "A Marian lex.s2t or fast_align table, instead of the run's.", **on)
    absl_flags.DEFINE_enum("replace_unknown", "none", ["none", "copy", "dictionary"], "What replaces <unk>.", **on)
    absl_flags.DEFINE_enum("combine", "probability", ["probability", "log_probability", "vote"], "For ensembles.", **on)
    absl_flags.DEFINE_list("weights", [], "The weight of each run in an ensemble.", **on)
    absl_flags.DEFINE_integer("mesh_vocab", None, "Devices that share the vocabulary.", lower_bound=1, **on)
    options.define_cells(flags)


def _numbers(flag: str, texts: list[str], kind: type) -> tuple:
    try:
        return tuple(map(kind, texts))
    except ValueError:
        raise UserError(f"--{flag} takes numbers joined by commas, not {','.join(texts)!r}.") from None


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Translates a chunk at a time, so that memory stays flat and a terminal gets its answers at once."""
    if not any(flags.workdir or ()):
        raise UserError("translate needs --workdir=DIR.")
    shortlist = None if flags.shortlist is None else _numbers("shortlist", flags.shortlist, int)
    if flags.coverage and (shortlist is None or flags.input == STDIO):
        raise UserError("--coverage needs --shortlist and --input.")
    workdirs = [each for given in flags.workdir for each in ([given] if os.path.isdir(given) else given.split(","))]
    inputs = map(file_of, filter(None, (flags.input, flags.coverage, flags.dictionary, flags.cells)))
    with text_output(flags.output, inputs) as output:
        from gru_research.training.loading import load

        translator = load(
            workdirs,
            cells=flags.cells,
            parameters=flags.parameters,
            weights=_numbers("weights", flags.weights, float),
            combination=flags.combine,
            dictionary=flags.dictionary,
            encoding=flags.encoding,
            mesh_vocab=flags.mesh_vocab,
        )
        names = ("beam_size", "batch_size", "length_penalty", "replace_unknown", "split_sentences")
        search: dict[str, Any] = {name: flags[name].value for name in names} | {"shortlist": shortlist}
        # Bad options, and a bad line anywhere in a file, are refused before anything is translated.
        translator.n_best([], flags.n_best, **search)
        if flags.input != STDIO and os.path.isfile(file_of(flags.input)):
            for number, line in enumerate(translator.read(flags.input, flags.encoding), 1):
                translator.segments([line], number, flags.split_sentences)
        if shortlist and flags.coverage:
            source = Text(flags.input, [list(translator.read(flags.input, flags.encoding))])
            texts = line_up([source, read_text(flags.coverage, "target", flags.encoding)])
            sentences, references = (text.lines for text in texts)
            _log.info(f"The lists cover {translator.coverage(sentences, references, shortlist):.2%} of the references.")

        done = 0
        for chunk in _chunks(translator.read(flags.input, flags.encoding)):
            for index, found in enumerate(translator.n_best(chunk, flags.n_best, first_line=done + 1, **search), done):
                for text, score in found:
                    print(f"{index}\t{score:.4f}\t{text}" if flags.n_best > 1 else text, file=output)
            output.flush()
            done += len(chunk)
    if translator.unfinished:
        _log.warning(f"{translator.unfinished:,} translations in {done:,} lines had not ended at the length limit.")


def _chunks(lines: Iterator[str]) -> Iterator[list[str]]:
    """As many lines as have arrived, up to a limit. A thread reads ahead, since a pipe may pause at any line."""
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_CHUNK_LINES)

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    chunk: list[str] = []
    while True:
        try:
            item = arrived.get(timeout=_PAUSE_SECONDS if chunk else None)
        except queue.Empty:
            yield chunk
            chunk = []
            continue
        if not isinstance(item, str):
            yield chunk
            if item is None:
                return
            raise item
        chunk.append(item)
        if len(chunk) == _CHUNK_LINES:
            yield chunk
            chunk = []
