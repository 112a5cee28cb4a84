"""The process around the command line. It imports little until Ctrl-C is in hand."""

import os
import sys

INTERRUPTED = 130


def run() -> None:
    try:
        from ._cli.main import run

        run()
    except KeyboardInterrupt:
        os.write(2, b"tensordiff: interrupted\n")
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    run()
