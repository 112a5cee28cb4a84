"""What CDNs, hubs and web servers really do, on the loopback interface."""

import html
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import pytest
from helpers import FORMATS, compare, placed, process, random, save_safetensors, statuses

from tensordiff._storage import backends, patience

SMALL = {f"layers.{n}.weight": random(128, 128, seed=n) for n in range(200)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        if not self.server.intercept(self):
            self.send_file(Path(unquote(urlsplit(self.path).path)[1:]))

    do_POST = do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def send_file(self, path):
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start)
        self.server.sent.append(len(body))
        return self.reply(206, body, Content_Range=f"bytes {start}-{last}/{path.stat().st_size}")

    def log_message(self, *args):
        pass


def serving(monkeypatch):
    monkeypatch.setattr(patience, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.sent, server.intercept = [], [], lambda handler: False
        server.url, server.over = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.handle_error = lambda *args: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


server, cdn = pytest.fixture(serving, name="server"), pytest.fixture(serving, name="cdn")


@pytest.mark.parametrize("name", ["safetensors", "torch", "npz", "gguf"])
def test_neighbouring_small_tensors_are_fetched_together(server, name):
    path = FORMATS[name][0](SMALL, "a")
    assert compare(path, f"{server.url}/{path}").ok
    assert sum(server.sent) < 1.2 * os.path.getsize(path)
    assert len(server.sent) < (40 if name != "npz" else 500)  # an .npz has a header for each array


SIGNED = "/cdn/a%2Fb?name=UTF-8%27%27a&sig=x%2Fy%3D~"


def test_a_signed_redirect_is_followed_as_written_and_again_when_it_expires(server):
    path, uses = save_safetensors(SMALL, "a.safetensors"), []

    def intercept(handler):
        if handler.path == f"/{path}":
            uses.clear()
            return handler.reply(302, Location=server.url + SIGNED)
        uses.append(1)
        is_valid = handler.path == SIGNED and len(uses) != 4
        return handler.send_file(Path(path)) if is_valid else handler.reply(403)

    server.intercept = intercept
    assert compare(SMALL, f"{server.url}/{path}", jobs=1).ok
    assert 2 < sum(target == f"/{path}" for target, _ in server.requests) < len(server.sent)


def test_the_hub_is_asked_once_and_only_needed_bytes_are_fetched(server, cdn, tmp_path):
    path = Path(save_safetensors(SMALL, "model.safetensors"))
    listing = [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "1" * 40}]

    def intercept(handler):
        if "/resolve/" in handler.path:
            return handler.reply(302, Location=cdn.url + SIGNED)
        if handler.path == SIGNED:
            return handler.send_file(path)
        is_list = "/tree/" in handler.path or "/paths-info/" in handler.path
        return handler.reply(200, json.dumps(listing if is_list else {"id": "me/model"}).encode())

    server.intercept = cdn.intercept = intercept
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "dummy"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
    done = process("compare", path, f"hf://me/model/{path}", env=os.environ | settings)
    assert done.stdout.endswith("PASS: 200 equal\n"), done.stderr
    assert sum(cdn.sent) < 1.2 * path.stat().st_size
    tokens = [
        headers["Authorization"] for target, headers in server.requests if "/resolve/" in target
    ]
    assert tokens == ["Bearer dummy"]
    assert not any(headers["Authorization"] for target, headers in cdn.requests)
    assert len(server.requests) < 12


@pytest.mark.parametrize(("seconds", "code", "pauses"), [("7", 0, [7]), ("3600", 2, [])])
def test_retry_after_is_honoured_within_a_limit(server, cli, monkeypatch, seconds, code, pauses):
    path, slept = save_safetensors({"w": random(3)}, "a.safetensors"), []
    monkeypatch.setattr(patience.time, "sleep", slept.append)
    server.intercept = lambda handler: not slept and handler.reply(429, Retry_After=seconds)
    assert (cli("compare", path, f"{server.url}/{path}").code, slept) == (code, pauses)


@pytest.mark.parametrize(
    "link",
    [
        lambda folder, name: f'<a href="./{quote(name)}">',
        lambda folder, name: f"<A class=x HREF='{html.escape(quote(name, ':/&'))}'>",
        lambda folder, name: f"<a href={folder}{quote(name)}>",
    ],
)
def test_a_listing_loses_no_file(server, link):
    keys = ["plain", "step:1", "a b&c", "sub:x/deep", "100%"]
    for key in keys:
        np.save(placed(f"run/{key}.npy"), random(2))

    def intercept(handler):
        if (folder := Path(unquote(handler.path)[1:])).is_dir():
            names = [f"{path.name}/" if path.is_dir() else path.name for path in folder.iterdir()]
            others = (
                '<a href="../"><a href="?sort=name"><a href="http://example.invalid/run/x.npy">'
            )
            page = others + "".join(link(handler.path, name) for name in names)
            return handler.reply(200, page.encode())

    server.intercept = intercept
    assert statuses(compare("run", f"{server.url}/run/")) == dict.fromkeys(keys, "equal")


@pytest.mark.parametrize("how", ["dead", "stalled", "dripping"])
def test_a_server_is_given_up_once_for_the_whole_run(server, cli, monkeypatch, how):
    monkeypatch.setattr(patience, "STALL_SECONDS", 0.5)
    path = save_safetensors({f"w{n}": random(1 << 20) for n in range(12)}, "a.safetensors")

    def intercept(handler):
        start, last = map(int, re.findall(r"\d+", handler.headers["Range"]))
        if last - start < 1 << 20:
            return False
        handler.close_connection = True
        if how == "dripping":
            span = f"bytes {start}-{last}/{os.path.getsize(path)}"
            handler.reply(206, Content_Range=span, Content_Length=last + 1 - start)
        while how != "dead" and not server.over.wait(0.05):
            handler.wfile.write(b"x" if how == "dripping" else b"")
        return True

    server.intercept = intercept
    outcome = cli("compare", path, f"{server.url}/{path}", "-j", 1)
    assert (outcome.code, "the server failed" in outcome.err) == (2, True)
    # aiohttp itself tries once more on a connection that it had kept.
    assert len(server.requests) - len(server.sent) <= 2 * patience.ATTEMPTS


def test_a_driver_is_waited_for_only_while_its_server_answers(monkeypatch):
    monkeypatch.setattr(patience, "STALL_SECONDS", 0.05)
    probed, never = threading.Event(), threading.Event()
    assert backends._watched(probed.wait, probed.set) is True
    with pytest.raises(TimeoutError):
        backends._watched(never.wait, lambda: backends._watched(never.wait))
    never.set()
