"""Commands: parse, call the library, print."""

import sys

from quantkit.cli.console import terminal, warn
from quantkit.errors import QuantkitError

INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. Whatever a user can cause ends in one message and a non-zero exit."""
    try:
        from quantkit.cli.app import app

        with terminal():
            app(arguments, prog_name="quantkit")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if _was_interrupted(error):
            sys.exit(INTERRUPTED)
        if not isinstance(error, QuantkitError | OSError | MemoryError):
            raise
        warn(f"Error: {_describe(error)}")
        sys.exit(1)


def _was_interrupted(error: BaseException) -> bool:
    """An extension module turns Ctrl-C during its import into an ImportError."""
    cause = error.__cause__ or error.__context__
    return isinstance(error, KeyboardInterrupt) or (cause is not None and _was_interrupted(cause))


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"Out of memory. Use smaller inputs or fewer samples. {error}".strip()
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)
