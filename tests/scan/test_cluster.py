"""A real Dask cluster of two worker processes on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from distributed import Client
from helpers import compare, random, save_safetensors, save_torch

from tensordiff import TensorDiffError
from tensordiff._commands.answer import answer
from tensordiff._scan import cluster as cluster_module

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The scheduler's address, and the processes: the scheduler, then the workers."""
    monkeypatch.setattr(cluster_module, "_BATCH_JOBS", 1)
    address, processes = free_address(), []
    with ExitStack() as cleanup:
        worker = ["worker", address, "--nthreads", "1", "--no-nanny"]
        for args in (["scheduler", "--port", address.rpartition(":")[2]], worker, worker):
            command = [sys.executable, "-m", "dask", *args, *LOCAL]
            processes.append(
                subprocess.Popen(command, cwd=tmp_path.parent, stderr=subprocess.DEVNULL)
            )
            cleanup.callback(processes[-1].wait)
            cleanup.callback(processes[-1].kill)
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes


@pytest.fixture
def dumps():
    expected = {f"w{n}": random(64, 64, seed=n) for n in range(40)} | {
        "big": random(2100, 2100),
        "logits": random(5, 99),
    }
    actual = {key: value * (1 + random(1)) for key, value in expected.items()} | {
        "big": expected["big"].T
    }
    return save_safetensors(expected, "a.safetensors"), save_torch(actual, "b.pt")


def test_the_same_fingerprint(cluster, dumps, cli):
    assert cli("fingerprint", dumps[1], "--out", "far.tdfp", "--scheduler", cluster[0]).code == 0
    assert cli("fingerprint", dumps[1], "--out", "near.tdfp").code == 0
    assert Path("far.tdfp").read_bytes() == Path("near.tdfp").read_bytes()
    assert compare("near.tdfp", dumps[1], scheduler=cluster[0]).ok


def test_the_same_digits_even_when_a_worker_is_killed(cluster, dumps):
    address, (_, victim, _) = cluster
    for options in ({}, {"trace": True}):
        assert (
            compare(*dumps, scheduler=address, **options).to_dict()
            == compare(*dumps, **options).to_dict()
        )
    report = answer(*dumps, {"scheduler": address}, lambda done, total: victim.kill())
    assert victim.wait() == -signal.SIGKILL
    assert report.to_dict() == compare(*dumps).to_dict()


@pytest.mark.skipif(
    not os.path.exists("/proc/self/cwd"), reason="needs a path that differs by process"
)
def test_a_path_that_the_workers_cannot_see(cluster, dumps, cli):
    outcome = cli("compare", dumps[0], f"/proc/self/cwd/{dumps[1]}", "--scheduler", cluster[0])
    assert outcome.code == 2
    assert "a worker cannot read" in outcome.err


def test_a_scheduler_that_dies(cluster, dumps):
    def kill(done, total):
        cluster[1][0].kill()
        time.sleep(0.01)

    with pytest.raises(TensorDiffError, match="--scheduler"):
        answer(*dumps, {"scheduler": cluster[0]}, kill)


def test_a_scheduler_that_is_not_there(dumps, cli, monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 1)
    outcome = cli("compare", *dumps, "--scheduler", free_address())
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "cannot connect" in outcome.err
