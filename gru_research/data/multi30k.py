"""The files of Multi30k (Elliott, Frank, Sima'an and Specia 2016): on this machine, or downloaded."""

import logging
import os
from pathlib import Path

from gru_research.core.errors import UserError
from gru_research.core.files import cache_directory, replacing

LANGUAGES = ("en", "de")
URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56/data/task1"
STEMS = {"train": "train", "valid": "val", "test": "test_2016_flickr"}

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60


def file_name(form: str, split: str, language: str) -> str:
    """A file's path below `URL`. `form` is "raw" or "tok"."""
    stem = STEMS[split]
    return f"raw/{stem}.{language}.gz" if form == "raw" else f"tok/{stem}.lc.norm.tok.{language}"


def local_file(form: str, split: str, language: str) -> Path | None:
    """The file in `$GRU_RESEARCH_DATA/multi30k`, plain or gzipped, or None if that folder lacks this form."""
    root = os.environ.get("GRU_RESEARCH_DATA")
    if not root or not Path(root, "multi30k", form).is_dir():
        return None
    plain = Path(root, "multi30k", file_name(form, split, language).removesuffix(".gz"))
    return plain if plain.exists() else plain.with_name(plain.name + ".gz")


def pair_of_files(form: str, split: str, languages: tuple[str, str] = LANGUAGES) -> list[Path]:
    """The source and the target of a split: those on this machine, or else downloaded."""
    return [local_file(form, split, language) or _download(form, split, language) for language in languages]


def _download(form: str, split: str, language: str) -> Path:
    """The file in the cache, fetched if it is not there yet."""
    import requests  # Most commands download nothing, and should not wait for this import.

    name = file_name(form, split, language)
    url, path = f"{URL}/{name}", cache_directory() / "multi30k" / name
    if path.exists():
        return path
    _log.info("Downloading %s", url)
    try:
        response = requests.get(url, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
    except requests.RequestException as error:
        raise UserError(
            f"Cannot download {url}: {error}. Try again, or put the corpus in $GRU_RESEARCH_DATA/multi30k/{form}."
        ) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_bytes(response.content)
    return path
