"""What the commands print: results on stdout; logs, progress and errors on stderr."""

import errno
import io
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caffe_repro.files import os_errors
from caffe_repro.progress import Item

if TYPE_CHECKING:
    from rich.console import Console

    from caffe_repro.reports.document import Document

SECONDS_BETWEEN_PLAIN_LINES = 10


@cache
def stderr_console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, highlight=False, markup=False, emoji=False)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a live display swaps sys.stderr, to keep log lines above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


class _Unfailing(io.FileIO):
    """A terminal that was closed, or a `tee` that Ctrl-C killed, must not take the run's snapshot with it."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def log_to_stderr() -> None:
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        raw = io.BufferedWriter(_Unfailing(sys.__stderr__.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(raw, sys.__stderr__.encoding, "backslashreplace", line_buffering=True)
    logger = logging.getLogger("caffe_repro")
    logger.handlers, logger.propagate = [_Handler()], False
    is_follower = int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK", "0") != "0"
    logger.setLevel(logging.ERROR if is_follower else logging.INFO)


def track(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """A bar on a terminal; when piped, a plain line now and then."""
    if sys.stderr.isatty():
        from rich.progress import track as bar

        yield from bar(items, description, total, console=stderr_console(), transient=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - last_line > SECONDS_BETWEEN_PLAIN_LINES:
            print(f"{description}: {done / total:.0%} ({done:,} of {total:,})", file=sys.stderr, flush=True)
            last_line = time.monotonic()


def check_writable(*outputs: Path | None) -> None:
    """Before long work, so that its result is not lost to a mistyped path."""
    for path in filter(None, outputs):
        with os_errors("write", path):
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (path.is_char_device() or path.is_fifo()):
                tempfile.TemporaryFile(dir=path.parent).close()


def report(document: "Document", data: Any, as_json: bool, as_markdown: bool, html: Path | None) -> None:
    if html:
        from caffe_repro.reports.to_html import write_html

        write_html(document, html)
        logging.getLogger(__name__).info("Wrote %s", html)
    if as_json:
        print(json.dumps(data, indent=1, default=str))
    elif as_markdown:
        from caffe_repro.reports.to_markdown import markdown

        print(markdown(document), end="")
    else:
        from rich.console import Console

        from caffe_repro.reports.to_terminal import show

        show(document, Console())
