"""Real servers on the loopback interface."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from helpers import FORMATS, compare, random, save_safetensors, statuses
from moto.server import ThreadedMotoServer

from tensordiff._storage import patience, remote

WEIGHTS = {"big": random(1500, 2000), "small": random(3)}
SIZE = WEIGHTS["big"].nbytes


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (path.is_file() and wanted) or server.ignores_range:
            return super().do_GET()
        data = path.read_bytes()
        body = data[int(wanted[1]) : int(wanted[2]) + 1]
        server.paths.append(self.path)
        fault = server.fault() if len(body) > 1_000_000 else None
        if isinstance(fault, int):
            return self.send_error(fault)
        self.send_response(206)
        start = 0 if fault == "wrong range" else wanted[1]
        self.send_header("Content-Range", f"bytes {start}-{wanted[2]}/{len(data)}")
        self.send_header("Content-Length", str(len(body) - (fault == "short")))
        self.send_header("ETag", "new" if fault == "changed" else "old")
        self.end_headers()
        server.sent.append(len(body))
        self.wfile.write(body[:-1] if fault in ("short", "dropped") else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(patience, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.sent, server.paths, server.ignores_range, server.fault = [], [], False, lambda: None
        server.url, server.handle_error = (
            f"http://127.0.0.1:{server.server_port}",
            lambda *args: None,
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["safetensors", "torch", "onnx", "npz", "gguf", "hdf5"])
def test_headers_only_and_then_each_byte_once(server, cli, name):
    path = FORMATS[name][0](WEIGHTS, "a b")
    url = f"{server.url}/{path}"
    assert cli("peek", url).code == cli("compare", path, url, "--structure-only").code == 0
    assert sum(server.sent) < SIZE / 20
    server.sent.clear()
    assert cli("compare", path, url, "--exact").code == 0
    assert SIZE <= sum(server.sent) < SIZE * 1.05
    assert len(server.sent) < 20


def test_a_fingerprint_is_made_from_a_url_and_read_from_one(server, cli):
    path = save_safetensors(WEIGHTS, "a.safetensors")
    assert cli("fingerprint", f"{server.url}/{path}", "--out", "far.tdfp").code == 0
    assert SIZE <= sum(server.sent) < SIZE * 1.05
    assert cli("fingerprint", path, "--out", "near.tdfp").code == 0
    assert Path("far.tdfp").read_bytes() == Path("near.tdfp").read_bytes()
    assert compare(f"{server.url}/far.tdfp", WEIGHTS).ok


def test_folders_and_indexes(server):
    FORMATS["safetensors index"][0](WEIGHTS, "run/step 1")
    equal = dict.fromkeys(WEIGHTS, "equal")
    for path in ("run/step 1", "run/step%201/", "run/step 1/model.safetensors.index.json"):
        assert statuses(compare(WEIGHTS, f"{server.url}/{path}")) == equal
    assert compare({"step 1": WEIGHTS}, f"{server.url}/run/").ok
    assert statuses(compare(WEIGHTS, Path("run/step 1").resolve().as_uri())) == equal


@pytest.mark.parametrize("fault", [503, "short", "dropped"])
def test_passing_faults_are_retried_a_bounded_number_of_times(server, cli, fault):
    url = f"{server.url}/{save_safetensors(WEIGHTS, 'a.safetensors')}"
    server.fault = partial(next, iter([fault] * 2), None)
    assert cli("compare", "a.safetensors", url).code == 0
    server.fault = lambda: fault
    outcome = cli("compare", "a.safetensors", url)
    assert outcome.code == 2
    assert f"failed {patience.ATTEMPTS} times" in outcome.err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("changed", "changed while"), ("wrong range", "another range"), (403, "HTTP 403")],
)
def test_faults_that_are_not_retried(server, cli, fault, cause):
    server.fault = lambda: fault
    outcome = cli(
        "compare", save_safetensors(WEIGHTS, "a.safetensors"), f"{server.url}/a.safetensors"
    )
    assert outcome.code == 2
    assert cause in outcome.err


def test_a_server_that_ignores_range(server, cli):
    server.ignores_range = True
    outcome = cli(
        "compare", save_safetensors(WEIGHTS, "a.safetensors"), f"{server.url}/a.safetensors"
    )
    assert outcome.code == 2
    assert "ignores Range" in outcome.err


@pytest.mark.parametrize(
    ("name", "fault"), [("a", None), ("a", 500), ("a", "dropped"), ("absent", None)]
)
def test_secrets_are_sent_but_never_shown(server, cli, name, fault):
    save_safetensors(WEIGHTS, "a.safetensors")
    server.fault = lambda: fault
    url = f"{server.url.replace('//', '//me:SECRET@')}/{name}.safetensors?sig=SECRET%2F"
    formats = ["json", "tsv", "junit", "markdown", "html"]
    outcome = cli(
        "compare", "a.safetensors", url, "--all", *(f"--report={f}=out.{f}" for f in formats)
    )
    assert outcome.code == (2 if fault or name == "absent" else 0)
    texts = [
        outcome.out,
        outcome.err,
        *cli("peek", url)[1:],
        *(Path(f"out.{f}").read_text() for f in formats),
    ]
    assert not any("SECRET" in text for text in texts)
    assert all(path.endswith("?sig=SECRET%2F") for path in server.paths)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    filesystem = fsspec.filesystem("s3")
    filesystem.call_s3("create_bucket", Bucket="weights")
    yield filesystem
    server.stop()


def test_s3(bucket, cli, monkeypatch):
    bucket.put(FORMATS["safetensors index"][0](WEIGHTS, "local"), "weights/run", recursive=True)
    bucket.pipe("weights/run/.git/x.npy", b"not entered")
    fetched, fetch = [], remote.Backend.fetch
    monkeypatch.setattr(
        remote.Backend, "fetch", lambda *args: fetched.append(args[-1] - args[-2]) or fetch(*args)
    )
    assert cli("peek", "s3://weights/run").code == 0
    assert sum(fetched) < SIZE / 100
    for url in ("s3://weights/run/", "s3://weights/run/model.safetensors.index.json"):
        fetched.clear()
        assert cli("compare", "local", url).out.endswith("PASS: 2 equal\n")
        assert SIZE <= sum(fetched) < SIZE * 1.01
    assert "no such file" in cli("peek", "s3://weights/absent.pt").err

    def replace_after_reading(*args):
        data = fetch(*args)
        if len(data) > 1_000_000:
            bucket.put(other, "weights/run/part-0.safetensors")
        return data

    other = save_safetensors({"big": -WEIGHTS["big"]}, "other.safetensors")
    monkeypatch.setattr(remote.Backend, "fetch", replace_after_reading)
    outcome = cli("compare", "local", "s3://weights/run")
    assert outcome.code == 2
    assert "changed while" in outcome.err


@pytest.mark.parametrize("login", ["KEY:SECRET", "KEY:SECRET/SECRET", "KEY:SECRET SECRET"])
def test_a_driver_cannot_quote_a_login(bucket, cli, login):
    outcome = cli("peek", f"s3://{login}@weights/a.safetensors")
    assert (outcome.code, "SECRET" in outcome.err) == (2, False)


def test_files_with_an_at_sign_keep_their_names(server):
    FORMATS["npy"][0]({"a@1": WEIGHTS["small"], "b@1": -WEIGHTS["small"]}, "run@2")
    report = compare("run@2", f"{server.url.replace('//', '//me:pw@')}/run@2/?mail=a@b")
    assert statuses(report) == {"a@1": "equal", "b@1": "equal"}


def test_a_transposed_remote_tensor_is_fetched_once(server):
    url = f"{server.url}/{FORMATS['torch'][0]({'big': WEIGHTS['big'].T}, 'a')}"
    assert compare({"big": WEIGHTS["big"].T.copy()}, url).ok
    assert sum(server.sent) < SIZE * 1.05
