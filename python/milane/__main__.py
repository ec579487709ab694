"""The `milane` command."""

import signal
import sys

from milane import _native


def main() -> None:
    # The command handles Ctrl-C itself; Python's handler would wait until it returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command([sys.executable, sys.argv[0]], sys.argv[1:]))


if __name__ == "__main__":
    main()
