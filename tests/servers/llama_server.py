"""Runs llama-server on 127.0.0.1, for the script that writes fixtures and for the benchmark."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request


@contextlib.contextmanager
def serving(programs, model, *flags):
    """Gives a function that posts JSON to a path, and returns the answer's bytes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    command = [programs / "llama-server", "-m", model, *address, *flags]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def post(path, body):
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        return fetch(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)).read()

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):
                    fetch(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            yield post
        finally:
            process.terminate()
