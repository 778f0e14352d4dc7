"""Where each split's text comes from, and how to know it again without parsing it."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gru_research.core.errors import UserError, unknown
from gru_research.core.text import PathLike, clean, raw_lines, side_by_side
from gru_research.data import grammar, multi30k
from gru_research.data.config import DataConfig
from gru_research.data.pair_tables import Direction, PairTable, without_boundaries
from gru_research.data.pairs import Pair
from gru_research.formats.lines import file_of, line_up, read_text, stream_lines
from gru_research.formats.tables import MARKUP_ENDINGS, ending_of, is_table

SPLITS = ("train", "valid", "test")
_MULTI30K = {"multi30k": "raw", "multi30k/raw": "raw", "multi30k/tok": "tok"}


@dataclass
class Source:
    """Some splits of a corpus. Equal `identity` and settings mean equal text.

    Attributes:
        read: Gives a stream of cleaned pairs for each of its splits.
        direction: Gives the languages and the order of its columns, as far as it names them.
    """

    name: str
    identity: list[str]
    read: Callable[[], Mapping[str, Iterable[Pair]]]
    direction: Callable[[], Direction] = Direction

    def check_filled(self, split: str, pairs: int) -> None:
        """Refuses a split that has no `pairs` with text."""
        if not pairs:
            raise UserError(f"The {split} set is empty: no line of {self.name} has text on both sides.")


def find_sources(config: DataConfig) -> list[Source]:
    """The sources that `config` names, that of the training set first. A later one overrides an earlier one's split."""
    own = own_files(config, "train", Direction)
    training = own or _named_corpus(config)
    others = (own_files(config, split, training.direction) for split in SPLITS[1:])
    return [training, *filter(None, others)]


def own_files(config: DataConfig, split: str, like: Callable[[], Direction]) -> Source | None:
    """The files that `config` names for a split, if any. `like` gives the direction of the training set."""
    file, tsv, source, target = (getattr(config, f"{split}_{kind}") for kind in ("file", "tsv", "source", "target"))
    if file and tsv:
        raise UserError(f"Give either data.{split}_file or data.{split}_tsv, not both.")
    if (file or tsv) and (source or target):
        one = f"data.{split}_{'file' if file else 'tsv'}"
        raise UserError(f"Give either {one}, or data.{split}_source and data.{split}_target, not both.")
    if path := file or tsv:
        table = functools.cache(lambda: PairTable(path, config, bool(tsv), like()))
        identity = [split, ".tsv" if tsv else ending_of(path), file_digest(path)]
        return Source(path, identity, lambda: {split: table()}, lambda: table().direction)
    if bool(source) != bool(target):
        raise UserError(f"data.{split}_source and data.{split}_target go together, but only one is set.")
    return _parallel_files(split, [source, target], config) if source else None


def _parallel_files(split: str, names: list[str], config: DataConfig) -> Source:
    files = list(map(file_of, names))
    # The ending says how a file is read, and what follows it which column.
    forms = [ending_of(file) + name[len(file) :] for name, file in zip(names, files, strict=True) if is_table(file)]
    identity = [split, *forms, *map(file_digest, files)]
    return Source(" and ".join(names), identity, lambda: {split: _parallel_pairs(names, config)})


def _parallel_pairs(names: list[str], config: DataConfig) -> Iterable[Pair]:
    if config.literal:
        return _plain_pairs(names, config.encoding)
    if all(ending_of(file_of(name)) in MARKUP_ENDINGS for name in names):
        texts = read_text(names[0], "source", config.encoding), read_text(names[1], "target", config.encoding)
        return filter(all, zip(*(text.lines for text in line_up(texts)), strict=True))
    source = stream_lines(names[0], "source", config.encoding, [config.source_language])
    target = stream_lines(names[1], "target", config.encoding, [config.target_language])
    return without_boundaries(side_by_side(names, [source, target]))


def _plain_pairs(paths: Sequence[PathLike], encoding: str = "utf-8") -> Iterable[Pair]:
    return side_by_side(list(map(str, paths)), [map(clean, raw_lines(path, encoding)) for path in paths])


def file_digest(name: str) -> str:
    """A hash of the bytes of a data file."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_file():
        raise UserError(f"Cannot read {name}: it is not a regular file. A corpus is read again when a run resumes.")
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from error


def _named_corpus(config: DataConfig) -> Source:
    name = config.corpus
    if name == "generated":
        if choose_languages(config, ("zh", "en")) != ("zh", "en"):
            raise UserError("The generated corpus goes from zh to en only.")
        return Source("the generated Chinese-to-English corpus", [], grammar.generate, lambda: Direction(("zh", "en")))
    # TFDS's catalogue lacks Multi30k, but stored runs may name it as if it were there.
    if form := _MULTI30K.get(name.removeprefix("tfds:").removesuffix(":1.0.0")):
        return _multi30k(form, choose_languages(config, multi30k.LANGUAGES))
    if not name.startswith("tfds:"):
        raise unknown("value for data.corpus:", name, ["generated", *_MULTI30K, "tfds:NAME"])
    return Source(name, [], functools.partial(_read_tfds, name.removeprefix("tfds:"), config))


def _multi30k(form: str, languages: tuple[str, str]) -> Source:
    def read() -> dict[str, Iterable[Pair]]:
        return {split: _plain_pairs(multi30k.pair_of_files(form, split, languages)) for split in SPLITS}

    # The address of a download names a commit, so the text behind it never changes.
    local = (multi30k.local_file(form, split, language) for split in SPLITS for language in languages)
    identity = [file_digest(str(path)) for path in local if path]
    return Source(f"multi30k/{form}", identity, read, lambda: Direction(languages))


def _read_tfds(name: str, config: DataConfig) -> Mapping[str, Iterable[Pair]]:
    from gru_research.data.catalogue import read_dataset  # TFDS takes seconds to import.

    return read_dataset(name, functools.partial(choose_languages, config))


def choose_languages(config: DataConfig, offered: tuple[str, ...]) -> tuple[str, str]:
    """The source and target languages: those that `config` names, and otherwise the corpus's own in order."""
    named = (config.source_language, config.target_language)
    for language in filter(None, named):
        if language not in offered:
            raise unknown(f"language for {config.corpus}:", language, offered)
    others = [language for language in offered if language not in named]
    if (not all(named) and len(offered) != 2) or (named[0] and named[0] == named[1]):
        raise UserError(f"Set data.source_language and data.target_language to two of: {', '.join(offered)}.")
    return named[0] or others[0], named[1] or others[-1]
