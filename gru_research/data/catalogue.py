"""Translation data sets from TensorFlow Datasets, which are downloaded when named."""

import contextlib
import difflib
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import tensorflow_datasets as tfds
import tensorflow_datasets.translate  # Registers the WMT sets.

from gru_research.core.errors import UserError
from gru_research.core.files import cache_directory
from gru_research.core.logs import keeping_root_logger
from gru_research.core.text import clean
from gru_research.data.pairs import Pair

# What data sets call each of our splits. The first name that a set has is taken.
_SPLITS = {"train": ("train",), "valid": ("validation", "valid", "val", "dev"), "test": ("test",)}
# Text fields that describe a pair, such as `source_language`. A bare `id` is Indonesian only in a `Translation`.
_LABEL = re.compile(r"(.*_)?(language|lang|id)")
# TFDS opens every archive through TensorFlow, and some builders call it themselves.
_TENSORFLOW_CALLS = {"download_and_extract", "extract", "iter_archive", "tf"}
# The `tensorflow` extra of setup.cfg, whose comment explains the bound.
_TENSORFLOW_PACKAGES = ("tensorflow", "numpy<2.6")


@keeping_root_logger()
def read_dataset(name: str, choose: Callable[[tuple[str, ...]], tuple[str, str]]) -> dict[str, Iterator[Pair]]:
    """The splits of the data set `name`, in the two languages that `choose` picks from those it has."""
    # TFDS would look for an unknown or namespaced name in Google Cloud Storage.
    known = tfds.list_builders(with_community_datasets=False)
    if (base := re.split(r"/|:\d", name)[0]) not in known:
        nearest = ", ".join(difflib.get_close_matches(base, known, cutoff=0))
        raise UserError(f"The TFDS catalogue has no data set {base!r}. The nearest names are: {nearest}.")

    folder = cache_directory() / "tfds"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / f"{base}.lock"), _explaining(name), contextlib.redirect_stdout(sys.stderr):
        # array_record is the one format that works without TensorFlow.
        builder = tfds.builder(name, data_dir=folder, file_format="array_record", try_gcs=False)
        fields = fields_by_language(builder)
        source, target = choose(tuple(fields))
        if not builder.is_prepared():
            _prepare(name, builder)
        splits = _our_splits(name, list(builder.info.splits))
        return {
            ours: _pairs(name, builder.as_data_source(theirs), (fields[source], fields[target]))
            for ours, theirs in splits.items()
        }


def fields_by_language(builder: tfds.core.DatasetBuilder) -> dict[str, str]:
    """The field of an example that holds each language, with the data set's own source first."""
    # These sets give their languages only in the name of a config: `en-fr`, `tatoeba_de`.
    if builder.name == "mtnt":
        source, target = builder.builder_config.name.split("-")
        return {source: "src", target: "dst"}
    if builder.name in ("tatoeba", "bucc"):
        source = builder.builder_config.name.removeprefix(f"{builder.name}_")
        return {source: "source_sentence", "en": "target_sentence"}
    return {language: language for language in _languages(builder.info)}


def _languages(info: tfds.core.DatasetInfo) -> tuple[str, ...]:
    features = dict(info.features.items())
    for feature in features.values():
        if isinstance(feature, tfds.features.TranslationVariableLanguages):
            return tuple(feature.languages)
    texts = [key for key, feature in features.items() if isinstance(feature, tfds.features.Text)]
    if not isinstance(info.features, tfds.features.Translation):
        texts = [key for key in texts if not _LABEL.fullmatch(key)]
    if len(texts) < 2:
        raise UserError(f"tfds:{info.name} is not a translation data set: its features are {', '.join(features)}.")
    return tuple(info.supervised_keys if set(info.supervised_keys or ()) == set(texts) else texts)


def _prepare(name: str, builder: tfds.core.DatasetBuilder) -> None:
    # TFDS itself finds that TensorFlow is missing only after the download, which can take hours.
    if _calls_tensorflow(builder):
        try:
            import tensorflow  # noqa: F401
        except Exception as error:  # Beside a NumPy that it does not know, it raises an AttributeError.
            raise _needs_tensorflow(name) from error
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


def _calls_tensorflow(builder: tfds.core.DatasetBuilder) -> bool:
    """Builders do not declare that they need TensorFlow, so this reads the names that their code uses."""
    if not isinstance(builder, tfds.core.GeneratorBasedBuilder):
        return False
    methods = (builder._split_generators, builder._generate_examples)
    return any(_TENSORFLOW_CALLS.intersection(method.__code__.co_names) for method in methods)


def _needs_tensorflow(name: str) -> UserError:
    # The launchers' environment is never activated, so a plain `pip` would install into another one.
    command = shlex.join([sys.executable, "-m", "pip", "install", *_TENSORFLOW_PACKAGES])
    return UserError(f"Preparing tfds:{name} needs TensorFlow, which cannot be imported. Run: {command}")


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Builders are other people's code, and fail in their own ways: no network, a manual download, a bad config."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # TFDS wraps the failure of its lazy import in errors of its own, but keeps the text.
        if re.search(r"(importing|No module named) '?tensorflow\b", str(error)):
            raise _needs_tensorflow(name) from error
        raise UserError(f"Cannot prepare tfds:{name}: {type(error).__name__}: {error}") from error


def _our_splits(name: str, offered: list[str]) -> dict[str, str]:
    """The data set's name for each of our splits that it has."""
    splits = {}
    for ours, names in _SPLITS.items():
        if found := [theirs for theirs in names if theirs in offered]:
            splits[ours] = found[0]
    if "train" not in splits:
        raise UserError(f"tfds:{name} has no train split, only: {', '.join(offered)}.")
    return splits


def _pairs(name: str, records: Any, fields: tuple[str, str]) -> Iterator[Pair]:
    with _explaining(name):
        for record in records:
            texts = record
            for value in record.values():
                if isinstance(value, dict) and "language" in value:  # Each example has languages of its own.
                    texts = dict(zip(map(bytes.decode, value["language"]), value["translation"], strict=True))
            if all(field in texts for field in fields):
                yield clean(texts[fields[0]].decode()), clean(texts[fields[1]].decode())
