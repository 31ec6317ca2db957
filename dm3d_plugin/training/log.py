"""A run's log, on the terminal and in a file."""

import logging
import sys
from pathlib import Path

from ..errors import lacks_room


class _LogFile(logging.FileHandler):
    """Drops its lines on a full disk, which the next checkpoint then reports once."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not lacks_room(sys.exc_info()[1]):
            super().handleError(record)


def open_log(path: Path | None = None, append: bool = False, quiet: bool = False) -> logging.Logger:
    """Send the package's messages to the terminal and to `path`. With `quiet`, only errors."""
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(_LogFile(path, "a" if append else "w", encoding="utf-8", errors="backslashreplace"))
    for handler, date in zip(handlers, ("%H:%M:%S", "%Y-%m-%d %H:%M:%S"), strict=False):
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", date))
    logger = logging.getLogger("dm3d_plugin")
    for previous in logger.handlers:
        previous.close()
    logger.handlers, logger.propagate = handlers, False
    logger.setLevel(logging.ERROR if quiet else logging.INFO)
    return logger
