"""The settings under `data`."""

from dataclasses import dataclass
from typing import Any, Literal

from gru_research.core.settings import Needs, Settings, setting

_Tokenizer = Literal["word", "space", "char", "sentencepiece"]
NAME_THE_COLUMNS = "Set data.source_column and data.target_column, each to a number from 1 or to a name in the header."


def _tokenizers(data: "DataConfig") -> set[str]:
    return {data.source_tokenizer or data.tokenizer, data.target_tokenizer or data.tokenizer}


def _reads_text(data: "DataConfig") -> bool:
    return not data.train_file.lower().endswith(".npz")


def _reads_table(data: "DataConfig") -> bool:
    return _reads_text(data) and any(key.endswith(("_tsv", "_file")) for key in data.files)


def _lacks_a_split(data: "DataConfig") -> bool:
    if not any(key.startswith("train") for key in data.files):
        return data.corpus.startswith("tfds:")
    return {key.partition("_")[0] for key in data.files} != {"train", "valid", "test"}


_NAMED_CORPUS = Needs("no training files", lambda c: not (c.data.train_source or c.data.train_tsv or c.data.train_file))
_LANGUAGES = Needs("a named corpus, or a table to read", lambda c: not c.data.train_source or _reads_table(c.data))
_TEXT = Needs("text, not an .npz", lambda c: _reads_text(c.data))
_TABLE = Needs("a table to read", lambda c: _reads_table(c.data))
_MISSING_SPLIT = Needs("no validation set, or no test set", lambda c: _lacks_a_split(c.data))
_OWN_TOKENIZER = Needs(
    "a side of text without a tokenizer of its own",
    lambda c: _reads_text(c.data) and not (c.data.source_tokenizer and c.data.target_tokenizer),
)
_OWN_SIZE = Needs(
    "a side of text without a vocabulary size of its own",
    lambda c: _reads_text(c.data) and not (c.data.source_vocab_size and c.data.target_vocab_size),
)
_COUNTED = Needs(
    "text, and a tokenizer other than sentencepiece",
    lambda c: _reads_text(c.data) and _tokenizers(c.data) != {"sentencepiece"},
)
_BY_ROWS = Needs("data.batch_tokens=0", lambda c: not (c.data.batch_tokens and "batch_tokens" in c.topics))


def _path(doc: str, topic: str = "translation") -> Any:
    # Content is compared by fingerprint when a run resumes, so files may move or be re-encoded.
    return setting("", doc, role="free", topic=topic)


def _of_pairs(default: Any, doc: str, **options: Any) -> Any:
    return setting(default, doc, topic="translation", **options)


@dataclass
class DataConfig(Settings):
    """What to train on, how to cut it into pieces, and how to batch it."""

    task: str = setting("translation", "What the model learns: a built-in task, or one from --cells.")
    options: dict[str, Any] = setting({}, "An option of the task.")
    train_file: str = _path("The training set.", "files")
    valid_file: str = _path("The validation set.", "files")
    test_file: str = _path("The test set.", "files")

    corpus: str = _of_pairs("generated", "generated, multi30k, multi30k/tok or tfds:NAME.", needs=_NAMED_CORPUS)
    train_source: str = _path("Training sentences, one a line (plain or compressed).")
    train_target: str = _path("Their translations, line by line.")
    valid_source: str = _path("Validation sentences.")
    valid_target: str = _path("Their translations.")
    test_source: str = _path("Test sentences.")
    test_target: str = _path("Their translations.")
    train_tsv: str = _path("Training pairs in one tab-separated file of any name.")
    valid_tsv: str = _path("Validation pairs in one tab-separated file.")
    test_tsv: str = _path("Test pairs in one tab-separated file.")
    source_column: str = setting(
        "",
        "A table's column of source text: a number from 1, or a name in its header. Empty: found from the table.",
        topic="table",
        needs=_TABLE,
    )
    target_column: str = setting("", "Its column of translations or labels.", topic="table", needs=_TABLE)
    header: Literal["auto", "yes", "no"] = setting(
        "auto",
        "Whether a table opens with a header. auto: if columns are named, or have usual names such as source, en "
        "or label.",
        topic="table",
        needs=_TABLE,
    )
    encoding: str = setting("utf-8", "The files' encoding, such as gbk or utf-16.", role="free", topic="text")
    literal: bool = _of_pairs(
        False,
        "Take lines and TSV files as they stand: quoting, <p> lines and marks such as @@ are text.",
        role="free",
    )
    source_language: str = _of_pairs(
        "", "The source language, such as en. Empty: the corpus's own, or its first.", needs=_LANGUAGES
    )
    target_language: str = _of_pairs("", "The target language.", needs=_LANGUAGES)
    holdout: int = setting(
        -1,
        "Examples taken out of training for each of the validation and test sets that is not given. "
        "-1: if neither is given and there are 2,000 pairs or more, 5% each, up to 1,000; in classify and regress, "
        "10% for validation alone, up to 2,000; in language_model, 5% of the characters each, up to 100,000.",
        least=-1,
        topic="holdout",
        needs=_MISSING_SPLIT,
    )
    max_pairs: int = _of_pairs(0, "Train on a fixed subset of this many pairs. 0: all of them.", least=0)

    tokenizer: Literal[_Tokenizer] = setting(
        "word", "How sentences are cut into pieces.", topic="text", needs=_OWN_TOKENIZER
    )
    source_tokenizer: Literal["", _Tokenizer] = _of_pairs("", "Overrides tokenizer for the source.")
    target_tokenizer: Literal["", _Tokenizer] = _of_pairs("", "Overrides tokenizer for the target.")
    vocab_size: int = setting(
        30_000,
        "Most ids in a vocabulary, the four special ones included. 0: no limit.",
        least=0,
        topic="text",
        needs=_OWN_SIZE,
    )
    source_vocab_size: int = _of_pairs(0, "Overrides vocab_size for the source, unless 0.", least=0)
    target_vocab_size: int = _of_pairs(0, "Overrides vocab_size for the target, unless 0.", least=0)
    min_count: int = setting(1, "Pieces seen less often than this are unknown.", least=1, topic="text", needs=_COUNTED)
    joint_vocabulary: bool = _of_pairs(False, "One vocabulary for both sides.")
    max_length: int = setting(
        200,
        "Training pairs with more pieces on a side are dropped and counted. classify and regress cut a text there.",
        least=1,
        topic="table",
        needs=_TEXT,
    )

    batch_size: int = setting(64, "Sequences in a batch.", least=1, needs=_BY_ROWS)
    batch_tokens: int = setting(
        0,
        "Instead of batch_size: most positions in a batch's longer side, padding included. 0: off.",
        least=0,
        topic="batch_tokens",
    )
    buckets: int = setting(
        3, "Most batch shapes. Each is compiled once; more of them waste less padding.", least=1, topic="buckets"
    )
    length: int = setting(100, "Steps in a generated sequence or a window; the delay in copy.", least=2, topic="length")

    @property
    def files(self) -> dict[str, str]:
        """The files that are named, by setting."""
        paths = (leaf for leaf in self.leaves() if leaf.key.startswith(("train_", "valid_", "test_")))
        return {leaf.key: leaf.value for leaf in paths if leaf.value}

    def _assign(self, name: str, value: object, key: str) -> None:
        # A column is a name or a number, and Python callers write the number bare.
        super()._assign(name, str(value) if name.endswith("_column") and type(value) is int else value, key)
