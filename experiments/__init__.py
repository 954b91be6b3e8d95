"""Launch, compare and play variants of the scripts. Here: how each of those commands runs."""

import signal
import sys
from collections.abc import Callable
from typing import Any, cast


def command(main: Callable[[], object]) -> None:
    """Print any path as the shell would take it, and end on a failing disk or Ctrl-C in a line."""
    cast(Any, sys.stdout).reconfigure(
        encoding="utf-8", errors="surrogateescape", line_buffering=True
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # kill is as clean as Ctrl-C
    try:
        main()
    except OSError as error:
        sys.exit(f"Cannot go on: {error}")
    except KeyboardInterrupt:
        print("Interrupted. It is safe to run the same command again.", file=sys.stderr)
        sys.exit(130)
