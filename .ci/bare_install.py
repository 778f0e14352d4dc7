"""The main job, from an install with nothing but the declared dependencies. Run it in an empty folder.

A stand-in for Multi30k is served on loopback, downloaded, trained on, translated and scored. So that the score means
something, it is a word-for-word translation that the preset's model learns in a few hundred steps.
"""

import functools
import http.server
import importlib
import importlib.util
import json
import os
import pkgutil
import random
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

import gru_research
from gru_research.cli.main import main
from gru_research.data import multi30k
from gru_research.data.catalogue import read_dataset

WORDS = {"a": "ein", "man": "mann", "dog": "hund", "runs": "läuft", "sees": "sieht", "big": "groß", "red": "rot"}
LINES = {"train": 600, "valid": 16, "test": 16}
SMALL = {
    "data.batch_size": 32,
    "data.buckets": 1,
    "model.hidden_size": 48,
    "model.embedding_size": 48,
    "optimizer.learning_rate": 0.01,
    "optimizer.warmup_steps": 20,
    "optimizer.decay_steps": 500,
    "train.steps": 500,
}


class Plain(tfds.core.GeneratorBasedBuilder):
    """A TFDS data set that is in no archive, and so needs no TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.Translation(["en", "de"]))

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        urls = [f"{multi30k.URL}/{multi30k.file_name('tok', 'test', language)}" for language in ("en", "de")]
        return {"train": self._generate_examples(*dl_manager.download(urls))}

    def _generate_examples(self, english: Path, german: Path) -> Iterator[tuple[int, dict[str, str]]]:
        lines = [path.read_text().splitlines() for path in (english, german)]
        for number, (en, de) in enumerate(zip(*lines, strict=True)):
            yield number, {"en": en, "de": de}


def write_corpus(site: Path) -> None:
    rng = random.Random(0)
    (site / "tok").mkdir(parents=True)
    for split, count in LINES.items():
        english = [rng.sample(list(WORDS), rng.randint(4, 5)) for _ in range(count)]
        german = [[WORDS[word] for word in sentence] for sentence in english]
        for language, sentences in (("en", english), ("de", german)):
            text = "".join(" ".join(sentence) + "\n" for sentence in sentences)
            (site / multi30k.file_name("tok", split, language)).write_text(text, "utf-8")


def serve(site: Path) -> str:
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def command(*arguments: str) -> str:
    return subprocess.check_output([Path(sys.executable).with_name("gru-research"), *arguments], text=True)


def check() -> None:
    assert Path(gru_research.__file__).is_relative_to(sys.prefix), "this is not the installed package"
    assert not importlib.util.find_spec("pytest"), "this install is not bare"
    # No module may need an extra just to be imported.
    for module in pkgutil.walk_packages(gru_research.__path__, "gru_research."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

    os.environ.pop("GRU_RESEARCH_DATA", None)
    os.environ.update(GRU_RESEARCH_CACHE=os.path.abspath("cache"), no_proxy="127.0.0.1")
    site = Path("site")
    write_corpus(site)
    multi30k.URL = serve(site)

    # In this process, since only here does the address point to the stand-in.
    small = [f"--config.{key}={value}" for key, value in SMALL.items()]
    assert main(["train", "--workdir=run", "--config=multi30k", *small]) == 0
    source, reference = (site / multi30k.file_name("tok", "test", language) for language in multi30k.LANGUAGES)
    command("translate", "--workdir=run", f"--input={source}", "--output=test.de")
    scores = json.loads(command("score", "--hypotheses=test.de", f"--references={reference}", "--json"))
    assert scores["bleu"] > 80, scores

    through_tfds = read_dataset("plain", lambda _: multi30k.LANGUAGES)["train"]
    assert sorted(target for _, target in through_tfds) == sorted(reference.read_text("utf-8").splitlines())


if __name__ == "__main__":
    check()
