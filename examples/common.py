"""What the examples share: a scratch folder, and running a command as a user would."""

import contextlib
import shlex
import subprocess
import sys
import tempfile


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def run(command, expect):
    """Print and run a `tensordiff ...` command, and stop unless it exits as expected."""
    print(f"\n$ {command}", flush=True)
    code = subprocess.run([sys.executable, "-m", *shlex.split(command)]).returncode
    if code != expect:
        sys.exit(f"it exited {code}, not {expect}")
