"""The `kgen` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python would only note a Ctrl-C, and act on it once the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = sys.argv[1:]
    script = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    return _native.run_command(sys.executable, script, arguments)


if __name__ == "__main__":
    sys.exit(main())
