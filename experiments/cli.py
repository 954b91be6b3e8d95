"""How each command prints and ends."""

import io
import signal
import sys
from collections.abc import Callable


def command(main: Callable[[], object]) -> None:
    """Print any path as the shell would take it, and end on a failing disk or Ctrl-C in a line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a notebook's is not
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # kill is as clean as Ctrl-C
    try:
        main()
    except OSError as error:
        sys.exit(f"Cannot go on: {error}")
    except KeyboardInterrupt:
        print("Interrupted. It is safe to run the same command again.", file=sys.stderr)
        sys.exit(130)
