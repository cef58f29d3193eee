"""The `sparsewire` command, also run as `python -m sparsewire`."""

import signal
import sys

from . import _native


def main() -> None:
    """Runs the command, and exits with its status."""
    # The command never returns to Python to run a handler, so Ctrl-C acts as on any program.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(["sparsewire", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
