"""Named corpora. Every download comes from a server on the loopback interface."""

import configparser
import functools
import gzip
import http.server
import importlib.util
import shlex
import sys
import threading
import types
from pathlib import Path

import pytest

from gru_research.core.errors import UserError
from gru_research.data import multi30k
from gru_research.data.config import DataConfig
from gru_research.data.corpus import load_corpus
from gru_research.data.sources import find_sources

tfds = pytest.importorskip("tensorflow_datasets")
catalogue = pytest.importorskip("gru_research.data.catalogue")

without_tensorflow = pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed")
# What runs of format 1 recorded for the files that `server` writes.
FINGERPRINTS = {
    "raw": "ef89cfeeab8a87ed60eb587467e8c4ec96adf542391b453f6f0067c0fd7fd26a",
    "tok": "78a973b81cedbfcce002bf2482dfe6bbbaa7f1055c9af0084221567c7125220a",
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a small Multi30k. Returns its folder, and the paths that have been asked for."""
    root, asked = tmp_path / "site" / "multi30k", []
    for form in "raw", "tok":
        (root / form).mkdir(parents=True)
        for split in multi30k.STEMS:
            for language in multi30k.LANGUAGES:
                text = "".join(f"{form} {split}\t{language} ü{line}\n" for line in range(12)).encode()
                name = multi30k.file_name(form, split, language)
                (root / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(multi30k, "URL", f"http://127.0.0.1:{site.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("GRU_RESEARCH_DATA", raising=False)
        yield types.SimpleNamespace(root=root, asked=asked)
        site.shutdown()


@pytest.fixture
def no_downloads(monkeypatch):
    """Stops TFDS where it would start to fetch one of its own data sets."""

    def fail(*_, **__):
        pytest.fail("a download was started")

    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", fail)


@pytest.fixture
def hint():
    """The command that installs the `tensorflow` extra's packages into this environment."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    return shlex.join([sys.executable, "-m", "pip", "install", *setup["options.extras_require"]["tensorflow"].split()])


def read(corpus, **settings):
    (source,) = find_sources(DataConfig(corpus=corpus, **settings))
    return {split: sum(zip(*pairs, strict=True), ()) for split, pairs in source.read().items()}


@pytest.mark.parametrize(
    ("corpus", "form"),
    [("multi30k", "raw"), ("multi30k/tok", "tok"), ("tfds:multi30k", "raw"), ("tfds:multi30k/tok:1.0.0", "tok")],
)
def test_a_download_equals_the_local_files_and_what_stored_runs_recorded(corpus, form, server, monkeypatch, capsys):
    config = DataConfig(corpus=corpus)
    downloaded = load_corpus(config)
    assert downloaded.valid.target == [f"{form} valid de ü{line}" for line in range(12)]
    assert capsys.readouterr().out == ""
    monkeypatch.setenv("GRU_RESEARCH_DATA", str(server.root.parent))
    assert load_corpus(config).fingerprint == downloaded.fingerprint == FINGERPRINTS[form]


def test_a_failed_download_is_explained_and_the_next_fetches_only_the_rest(server):
    missing = server.root / "raw/val.de.gz"
    missing.rename(server.root / "aside")
    with pytest.raises(UserError, match=r"Cannot download .*/raw/val.de.gz: 404.*GRU_RESEARCH_DATA/multi30k/raw"):
        read("multi30k")
    (server.root / "aside").rename(missing)
    server.asked.clear()
    assert read("multi30k", source_language="de")["valid"][0] == "raw valid de ü0"
    assert server.asked == ["/raw/val.de.gz", "/raw/test_2016_flickr.de.gz", "/raw/test_2016_flickr.en.gz"]


def test_a_download_that_is_cut_short_is_not_kept(server, monkeypatch, cache):
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "copyfile", lambda _, file, to: to.write(file.read(9)))
    with pytest.raises(UserError, match="Cannot download"):
        read("multi30k/tok")
    assert not list(cache.glob("multi30k/*/*"))


class ManyLanguages(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        feature = tfds.features.TranslationVariableLanguages(["de", "en", "fr"])
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"translations": feature}))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield 0, {"translations": {"de": "Katze", "en": "cat", "fr": "chat"}}
        yield 1, {"translations": {"de": "Hund", "en": "dog"}}


class TwoLanguages(ManyLanguages):
    def _info(self):
        features = tfds.features.Translation(["id", "en"])
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("en", "id"))

    def _generate_examples(self):
        yield 0, {"id": "kucing", "en": "cat"}


class Labelled(ManyLanguages):
    def _info(self):
        names = ("id", "source_language", "source", "target_language", "target")
        features = tfds.features.FeaturesDict({name: tfds.features.Text() for name in names})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _generate_examples(self):
        yield 0, {"id": "7", "source_language": "de", "source": "Katze", "target_language": "en", "target": "cat"}


class NamedSplits(TwoLanguages):
    BUILDER_CONFIGS = tuple(
        tfds.core.BuilderConfig(name=name)
        for name in ("train-validation-dev", "train-valid", "train-val", "train-dev", "valid")
    )

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in (*self.builder_config.name.split("-"), "test")}

    def _generate_examples(self, split):
        yield 0, {"en": split, "id": "kucing"}


class InAnArchive(TwoLanguages):
    def _split_generators(self, dl_manager):
        dl_manager.download_and_extract(f"{multi30k.URL}/raw/train.en.gz")
        return {"train": self._generate_examples()}


class InAnArchiveByWayOfAHelper(InAnArchive):
    def _split_generators(self, dl_manager):
        return super()._split_generators(dl_manager)


@pytest.mark.parametrize(
    ("corpus", "settings", "pair"),
    [
        ("tfds:two_languages", {}, ("cat", "kucing")),
        ("tfds:two_languages", {"target_language": "en"}, ("kucing", "cat")),
        ("tfds:many_languages", {"source_language": "fr", "target_language": "en"}, ("chat", "cat")),
        ("tfds:labelled", {}, ("Katze", "cat")),
    ],
)
def test_languages_are_the_same_when_prepared_and_when_read_again(corpus, settings, pair):
    assert read(corpus, **settings) == read(corpus, **settings) == {"train": pair}


@pytest.mark.parametrize("config", ["train-validation-dev", "train-valid", "train-val", "train-dev"])
def test_a_validation_split_is_kept_under_any_of_its_names(config):
    sources = {split: pair[0] for split, pair in read(f"tfds:named_splits/{config}").items()}
    assert sources == {"train": "train", "valid": config.split("-")[1], "test": "test"}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("wmt14_translate/de-en", {"de": "de", "en": "en"}),
        ("ted_hrlr_translate/pt_to_en", {"pt": "pt", "en": "en"}),
        ("para_crawl/ende", {"en": "en", "de": "de"}),
        ("opus/medical", {"de": "de", "en": "en"}),
        ("mtnt/fr-en", {"fr": "src", "en": "dst"}),
        ("tatoeba/tatoeba_id", {"id": "source_sentence", "en": "target_sentence"}),
        ("bucc/bucc_zh", {"zh": "source_sentence", "en": "target_sentence"}),
    ],
)
def test_the_languages_of_the_catalogue(name, fields, tmp_path):
    builder = tfds.builder(name, data_dir=tmp_path, try_gcs=False)
    assert list(catalogue.fields_by_language(builder).items()) == list(fields.items())
    assert set(fields.values()) <= set(builder.info.features.keys())


@pytest.mark.parametrize(
    ("corpus", "settings", "message"),
    [
        ("tfds:two_langauges", {}, "nearest names are: two_languages"),
        ("tfds:many_languages", {}, "two of: de, en, fr"),
        ("tfds:two_languages", {"source_language": "zh"}, "Choose from: en, id"),
        ("tfds:named_splits/valid", {}, "no train split, only: valid, test"),
    ],
)
def test_mistakes_are_named(corpus, settings, message):
    with pytest.raises(UserError, match=message):
        read(corpus, **settings)


@without_tensorflow
@pytest.mark.parametrize(
    "name",
    [
        *(f"wmt{year}_translate/de-en" for year in (*range(13, 20), "_t2t")),
        *("ted_hrlr_translate/pt_to_en", "ted_multi_translate", "mtnt", "para_crawl/ende", "opus"),
        *("tatoeba/tatoeba_de", "in_an_archive"),
    ],
)
def test_a_missing_tensorflow_is_reported_before_the_download(name, no_downloads, hint):
    with pytest.raises(UserError) as refusal:
        catalogue.read_dataset(name, lambda languages: languages[:2])
    assert str(refusal.value) == f"Preparing tfds:{name} needs TensorFlow, which cannot be imported. Run: {hint}"


def test_a_broken_tensorflow_is_reported_before_the_download(no_downloads, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    with pytest.raises(UserError, match="needs TensorFlow"):
        read("tfds:wmt14_translate/de-en")


@without_tensorflow
def test_a_need_for_tensorflow_that_shows_only_later_gets_the_hint_too(server, hint):
    with pytest.raises(UserError) as refusal:
        read("tfds:in_an_archive_by_way_of_a_helper")
    assert str(refusal.value).endswith(hint)


def test_a_prepared_set_is_read_without_tensorflow(server, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(InAnArchive, "_split_generators", TwoLanguages._split_generators)
        read("tfds:in_an_archive")
    assert read("tfds:in_an_archive") == {"train": ("cat", "kucing")}
