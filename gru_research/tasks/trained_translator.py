"""What `load` gives for runs of the translation task."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike
from gru_research.data.dictionary import read_dictionary
from gru_research.formats.lines import stream_lines
from gru_research.models.seq2seq import Seq2Seq
from gru_research.models.translator import Translator
from gru_research.models.typed import TypedInput
from gru_research.training.config import Config


class TrainedTranslator(Translator):
    """A `Translator` of stored runs. Its `config`, `model` and `evaluate` are those of the first."""

    def __init__(
        self, runs: Sequence[Any], dictionary: PathLike | None = None, encoding: str = "utf-8", **options: Any
    ) -> None:
        _check_vocabularies(runs)
        self._runs, first = runs, runs[0].task
        source, target = first.vocabularies
        given = read_dictionary(dictionary, source, target, encoding) if dictionary else None
        find_dictionary = first.stored_dictionary if given is None else lambda: given
        members = [run.task.member(run.arrays) for run in runs]
        revisions = tuple(run.run.revision for run in runs)
        options |= {"typed": TypedInput(source, first.profile), "revision": revisions if any(revisions) else None}
        super().__init__(members, source, target, first.config.decode, find_dictionary, **options)
        self.config: Config = runs[0].config

    @property
    def model(self) -> Seq2Seq:
        """The NNX module."""
        return self._runs[0].model

    def evaluate(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """As `Trained.evaluate`. A file to score is a table of pairs."""
        if len(self._runs) > 1:
            raise UserError("evaluate takes one run. To score an ensemble, use translate and then score.")
        return self._runs[0].evaluate(*arguments, **keywords)

    def read(self, path: PathLike, encoding: str = "utf-8") -> Iterator[str]:
        """The lines of a file, or the source side of a table."""
        data, (language, _) = self.config.data, self._runs[0].task.profile.languages
        return stream_lines(path, "source", encoding, [language, data.source_language, data.source_column])

    def predict(self, inputs: Any, encoding: str = "utf-8") -> list[str]:
        """The translation of each sentence in a list, or in a file of that name."""
        is_file = isinstance(inputs, str | os.PathLike)
        return self.translate(self.read(inputs, encoding) if is_file else inputs)

    def stream(self, *arguments: Any, **keywords: Any) -> Any:
        """Raises: a translator needs a source."""
        raise UserError("A translation run generates only from a source. Use translate.")

    generate = stream


def _check_vocabularies(runs: Sequence[Any]) -> None:
    for run in runs[1:]:
        for side, ours, theirs in zip(
            ("source", "target"), runs[0].task.vocabularies, run.task.vocabularies, strict=True
        ):
            cuts = [(vocabulary.tokenizer.name, vocabulary.tokenizer.state()) for vocabulary in (ours, theirs)]
            if cuts[0] != cuts[1] or ours.tokens != theirs.tokens:
                raise UserError(
                    f"{runs[0].directory} and {run.directory} have different {side} vocabularies ({len(ours):,} "
                    f"{cuts[0][0]} and {len(theirs):,} {cuts[1][0]} pieces). An ensemble combines probabilities "
                    "word by word, so its members must be trained on the same data with the same tokenizer settings."
                )
