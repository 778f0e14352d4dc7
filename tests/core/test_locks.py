"""Locks on a disk; and leases, listings and writes through gcsfs, against a loopback stand-in for Cloud Storage."""

import contextlib
import http.server
import itertools
import json
import threading
import time
import urllib.parse

import pytest
from etils import epath
from etils.epath import backend

from gru_research import UserError
from gru_research.core import locks
from gru_research.core.cloud import as_path
from gru_research.core.files import remove_partial_files, write_whole
from gru_research.core.locks import locked

IN_USE = "is in use by another process. Stop it, or choose another workdir."
FOLDER, LOCK = as_path("gs://bucket/run"), "run/.lock"


class Storage(http.server.HTTPServer):
    """The part of the JSON API that lists, reads and uploads objects."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.objects, self.generations = {}, itertools.count(100)
        self.before_upload = lambda name, content: None

    def put(self, name, content):
        self.objects[name] = next(self.generations), content

    def describe(self, name):
        generation, content = self.objects[name]
        return {"name": name, "size": str(len(content)), "generation": str(generation)}

    def lease(self):
        return json.loads(self.objects[LOCK][1])

    def lease_to_rival(self, seconds):
        self.put(LOCK, json.dumps({"holder": "rival", "expires": time.time() + seconds}).encode())


class Request(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        # gcsfs asks two ways at once whether a path exists, and hangs up on the slower.
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content)

    def query(self):
        return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))

    def do_GET(self):
        name = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path.partition("/o/")[2])
        if not name:
            names = [each for each in self.server.objects if each.startswith(self.query().get("prefix", ""))]
            return self.answer(200, {"items": [self.server.describe(each) for each in names]})
        if name not in self.server.objects:
            return self.answer(404, {})
        return self.answer(200, self.server.objects[name][1] if "alt" in self.query() else self.server.describe(name))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        parts = body.split(b"\n" + body.partition(b"\n")[0])
        metadata, content = (part.partition(b"\n\n")[2] for part in parts[:2])
        name = json.loads(metadata)["name"]
        if status := self.server.before_upload(name, content):
            return self.answer(status, {})
        generation = str(self.server.objects.get(name, [0])[0])
        if self.query().get("ifGenerationMatch", generation) != generation:
            return self.answer(412, {})
        self.server.put(name, content)
        return self.answer(200, self.server.describe(name))


@pytest.fixture
def storage(monkeypatch):
    # The class in gcsfs.core speaks HTTP to its endpoint alone. Its subclass would also ask Google about the bucket.
    client = pytest.importorskip("gcsfs.core").GCSFileSystem
    with Storage() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        bucket = client(project="test", token="anon", endpoint_url=url, skip_instance_cache=True)
        monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: bucket)
        yield server
        server.shutdown()


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_folder_has_one_holder_and_is_free_again_after_a_failure(place, tmp_path, request):
    folder = epath.Path(tmp_path / "new" / "run")
    if place == "bucket":
        request.getfixturevalue("storage")
        folder = FOLDER
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), locked(folder) as check:
            with pytest.raises(UserError, match=IN_USE), locked(folder):
                pass
            check()
            raise ZeroDivisionError


def test_the_lease_of_a_killed_process_is_taken_over_once_it_has_expired(storage):
    storage.lease_to_rival(30)
    with pytest.raises(UserError, match=r"try again in \d+ seconds"), locked(FOLDER):
        pass
    storage.lease_to_rival(-1)
    with locked(FOLDER):
        assert storage.lease()["holder"] != "rival"


def test_a_run_copied_from_a_disk_is_free(storage):
    storage.put(LOCK, b"")
    with locked(FOLDER):
        assert storage.lease()["expires"] > time.time()


@pytest.mark.parametrize("expired", [False, True])
def test_a_rival_that_writes_between_our_read_and_our_write_wins(storage, expired):
    if expired:
        storage.lease_to_rival(-1)
    storage.before_upload = lambda *_: storage.lease_to_rival(30)
    with pytest.raises(UserError, match=IN_USE), locked(FOLDER):
        pass
    assert storage.lease()["holder"] == "rival"


def test_an_upload_that_arrives_twice_still_wins(storage):
    storage.before_upload = storage.put
    with locked(FOLDER):
        assert storage.lease()["expires"] > time.time()


def test_a_bucket_that_forbids_writing_is_not_called_busy(storage):
    storage.before_upload = lambda *_: 403
    with pytest.raises(OSError, match="Forbidden"), locked(FOLDER):
        pass


def test_the_lease_is_renewed_in_the_background_even_after_a_failure(storage, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.01)
    statuses, renewed = iter([403, None]), threading.Event()
    with locked(FOLDER):
        storage.before_upload = lambda *_: next(statuses, None) or renewed.set()
        assert renewed.wait(30)
    assert storage.lease()["expires"] == 0


def test_a_process_that_slept_past_its_lease_renews_it_before_writing(storage):
    with locked(FOLDER) as check:
        storage.put(LOCK, json.dumps(storage.lease() | {"expires": time.time() - 1}).encode())
        check()
        assert storage.lease()["expires"] > time.time()


def test_a_lost_lease_stops_the_writer_and_stays_with_its_new_holder(storage):
    with locked(FOLDER) as check:
        storage.lease_to_rival(30)
        with pytest.raises(UserError, match="lost its lease on gs://bucket/run"):
            check()
    assert storage.lease()["holder"] == "rival" and storage.lease()["expires"] > time.time()


def test_a_path_sees_what_another_process_wrote_after_its_folder_was_listed(storage):
    write_whole(FOLDER / "config.json", b"{}")
    remove_partial_files(FOLDER)
    (config,) = FOLDER.iterdir()
    storage.put("run/results.json", b"{}")
    assert not backend.fsspec_backend.exists("gs://bucket/run/results.json")  # What a plain epath.Path would answer.
    assert (config.parent / "results.json").exists()
    assert storage.objects["run/config.json"][1] == b"{}" and len(storage.objects) == 2
