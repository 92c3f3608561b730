"""The `byway` command."""

import signal
import sys

from ._native import _command


def main() -> int:
    # The command expects the signals as they were before Python started.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # With -P, a copy does not import from the current folder.
    return _command([sys.executable, "-P", "-m", "byway"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
