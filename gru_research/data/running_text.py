"""The training, validation and test text of a language model. None of it need fit in memory."""

import dataclasses
import functools
import hashlib
import io
from collections.abc import Iterator
from typing import Any, Self

from gru_research.core.errors import UserError
from gru_research.core.text import running_text
from gru_research.data import cache
from gru_research.data.config import DataConfig
from gru_research.data.sources import file_digest

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 100_000


@dataclasses.dataclass(frozen=True)
class RunningText:
    """The characters of a file from `start` to `stop`. `digest` is of all its text, however that was saved."""

    path: str
    encoding: str
    digest: str
    start: int
    stop: int

    @classmethod
    def of_file(cls, path: str, encoding: str) -> Self:
        """A whole file."""
        key = ["text", file_digest(path), encoding]
        notes, _ = cache.fetch(key, functools.partial(_measure, path, encoding))
        return cls(path, encoding, notes["digest"], 0, notes["characters"])

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def identity(self) -> str:
        """Equal for equal text."""
        return f"{self.digest}:{self.start}:{self.stop}"

    def parts(self) -> Iterator[str]:
        """All of it, some megabytes at a time."""
        position = 0
        for part in running_text(self.path, self.encoding):
            if position + len(part) > self.start:
                yield part[max(self.start - position, 0) : self.stop - position]
            position += len(part)
            if position >= self.stop:
                return

    def lines(self) -> Iterator[str]:
        """Its lines with their line feeds. A very long one comes in several parts."""
        for part in self.parts():
            yield from io.StringIO(part, newline="\n")

    def without_end(self, characters: int) -> tuple[Self, Self]:
        """All but the end, and the end, which has at most so many `characters`."""
        cut = self.stop - characters
        # The end opens with a line if one starts in its first half, or else with a word.
        nearby = "".join(dataclasses.replace(self, start=cut - 1, stop=cut + characters // 2).parts())
        cut += max(nearby.find("\n") if "\n" in nearby else nearby.find(" "), 0)
        return dataclasses.replace(self, stop=cut), dataclasses.replace(self, start=cut)


def _measure(path: str, encoding: str) -> tuple[dict[str, Any], list[Any]]:
    digest, characters, blank = hashlib.sha256(), 0, True
    for part in running_text(path, encoding):
        digest.update(part.encode())
        characters += len(part)
        blank = blank and part.isspace()
    if blank:
        raise UserError(f"{path} has no text.")
    return {"digest": digest.hexdigest(), "characters": characters}, []


def find_text(config: DataConfig, split: str) -> RunningText | None:
    """The text of a split: its own file, or else a part of the training file. None if there is no such split."""
    if split != "train" and (path := getattr(config, f"{split}_file")):
        return RunningText.of_file(path, config.encoding)
    missing = [name for name in ("test", "valid") if config.holdout and not getattr(config, f"{name}_file")]
    if split not in ("train", *missing):
        return None
    if not config.train_file:
        raise UserError("A language model needs text to learn from. Name a file with --config.data.train_file=FILE.")
    train = RunningText.of_file(config.train_file, config.encoding)
    size = config.holdout if config.holdout > 0 else min(int(_HELD_OUT_SHARE * len(train)) + 1, _MOST_HELD_OUT)
    if size * len(missing) >= len(train):
        raise UserError(
            f"{config.train_file} has {len(train):,} characters, too few to hold out {size:,} for each of "
            f"{' and '.join(missing)}. Lower data.holdout, or set it to 0."
        )
    for name in missing:
        train, end = train.without_end(size)
        if name == split:
            return end
    return train
