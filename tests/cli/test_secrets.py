"""No login, query or fragment of a URL is shown, however it came in and whatever it holds."""

import json
import socket
import traceback
from pathlib import Path

import numpy as np
import pytest
from helpers import compare, config

import tensordiff
from tensordiff import TensorDiffError
from tensordiff._base import urls
from tensordiff._base.errors import cause_at
from tensordiff._storage import patience

ODD = ["", "/", "@", "?", "#", " ", "'", '"', ": ", "[", "\\", "%2F"]
FORMATS = ["json", "tsv", "junit", "markdown", "html"]


@pytest.fixture(params=ODD)
def url(request, monkeypatch):
    """Its port is closed. No way to read it leads to a host other than 127.0.0.1."""
    monkeypatch.setattr(patience, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "*")
    np.save("w.npy", np.ones(4))
    secret = f"SECRET{request.param}SECRET"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://me:{secret}@127.0.0.1:{closed.getsockname()[1]}/f.tdfp?token={secret}"


def test_no_option_shows_them(cli, url):
    both = "compare", "w.npy", "w.npy", "--trace"
    options = [
        "--tokenizer",
        "--config",
        "--order",
        "--baseline",
        "--adapter",
        "--report",
        "--atol",
    ]
    commands = [
        *((*both, option, url) for option in options),
        (*both, f"--report=json={url}"),
        (*both, "--scheduler", url),
        (*both, url),
        ("compare", "w.npy", url),
        ("history", "w.npy", url),
    ]
    for name in ("tokenizer", "order", "baseline", "adapter", "atol"):
        rules = config(f"[defaults]\n{name} = {json.dumps(url)}", f"{name}.toml")
        commands.append((*both, "--config", rules))
    for command in commands:
        formats = FORMATS if command[0] == "compare" else ["json", "html"]
        outcome = cli(*command, *(f"--report={name}=out.{name}" for name in formats))
        assert outcome.code == 2, command
        reports = [path.read_text() for path in Path().glob("out.*")]
        assert "secret" not in "".join([*outcome[1:], *reports]).replace("a secret", "").lower()
    for command in (
        (url,),
        ("peek", url),
        ("fingerprint", "w.npy", "--out", url),
        ("hist", "w.npy", "--out", url),
        ("record", url, "--inputs", "w.npy", "--out", "run"),
        ("record", "w.npy", "--inputs", "w.npy", "--out", url),
    ):
        outcome = cli(*command)
        assert (outcome.code, "SECRET" in outcome.err) == (2, False), outcome.err


def test_no_exception_shows_them(url):
    calls = [
        *(
            lambda name=name, value=value: compare("w.npy", "w.npy", trace=True, **{name: value})
            for name in ("tokenizer", "config", "order", "baseline", "adapter")
            for value in (url, Path(url))
        ),
        lambda: compare("w.npy", "w.npy", config=[url]),
        lambda: tensordiff.load(url),
        lambda: tensordiff.dump(1, url),
        lambda: tensordiff.fingerprint("w.npy", Path(url)),
    ]
    for call in calls:
        with pytest.raises(TensorDiffError) as raised:
            call()
        assert "SECRET" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:pw@host.org/f?sig=1#a", "https://host.org/f"),
        ("https://host.org/f#token=1", "https://host.org/f"),
        ("https://host.org/f?mail=a@b&sig=1", "https://host.org/f"),
        ("https://me:p@w@host.org/f", "https://host.org/f"),
        ("https://me:12/34@host.org/f", "https://***@host.org/f"),
        ("https://to/ken@host.org/f", "https://***@host.org/f"),
        ("https://me:pw@host.org/f?mail=a@b&sig=1", "https://***"),
        ("s3://key:se/cret@bucket/f", "s3://***@bucket/f"),
        ("tcp://me:pw@127.0.0.1:1", "tcp://127.0.0.1:1"),
        ("zip::s3://key:pw@bucket/f", "zip::s3://bucket/f"),
        *(
            (harmless, harmless)
            for harmless in (
                "hf://org/model@main/f",
                "s3://bucket/run@2/f",
                "http://127.0.0.1:8000/run@2/f",
                "https://host.org/@scope/f",
                "file:///home/me@corp/f",
                "runs/what?/me@home#2",
                "C:/runs/a@b",
            )
        ),
    ],
)
def test_only_what_may_be_secret_is_hidden(given, shown):
    assert urls.redacted(given) == urls.redacted(shown) == shown
    assert str(TensorDiffError(f"{given}: it lacks w@scale")) == f"{shown}: it lacks w@scale"


def test_the_words_of_a_library_are_withheld_only_if_they_quote_one():
    url = "s3://KEY:Pass/word@bucket/f?sig=abc"
    for quote in ('Invalid bucket name "KEY:Pass"', "no host pass", "x%2Fword", "f?sig=abc"):
        assert quote not in cause_at(url, ValueError(quote))
    assert cause_at(url, ValueError("no such bucket")) == "ValueError: no such bucket"


def test_a_file_url_serves_for_a_text_file():
    Path("rules").mkdir()
    Path("rules/order.txt").write_text("b\na\n")
    rules = Path(config('[defaults]\ntrace = true\norder = "order.txt"', "rules/a b.toml"))
    values = {"a": np.ones(2), "b": np.ones(2)}
    report = compare(values, values, config=rules.resolve().as_uri())
    assert [entry.key for entry in report.entries] == ["b", "a"]
