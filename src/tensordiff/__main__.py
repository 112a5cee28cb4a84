"""The process around the command line. It imports little until Ctrl-C is in hand."""

import gc
import os
import sys

INTERRUPTED = 130


def run() -> None:
    # Nearly all objects live to the end, so frequent collections only cost time.
    gc.set_threshold(100_000, 50, 50)
    try:
        from ._cli.main import run

        run()
    except KeyboardInterrupt:
        os.write(2, b"tensordiff: interrupted\n")
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    run()
