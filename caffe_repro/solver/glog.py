"""Log lines in the form of glog, Caffe's logging library. Parsers pick their words by position."""

import logging
import os
import sys
from datetime import datetime
from pathlib import Path

from caffe_repro.files import os_errors

_SEVERITIES = "IWE"  # information, warning and error; GLOG_minloglevel counts them from 0


def write(message: str, source: str, severity: int = 0) -> str:
    """Prints to stderr, and returns what it printed. `source` is a file and line. Every line gets the prefix."""
    threshold = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112 - glog's spelling
    if threshold.isdecimal() and severity < int(threshold):
        return ""
    prefix = f"{_SEVERITIES[severity]}{datetime.now():%m%d %H:%M:%S.%f} {os.getpid():5} {source}] "
    text = "".join(f"{prefix}{line}\n" for line in message.split("\n"))
    print(text, end="", file=sys.stderr, flush=True)
    return text


class GlogHandler(logging.Handler):
    """With a folder, it also keeps the log in a new file there, which caffe.INFO links to."""

    def __init__(self, folder: Path | None = None):
        super().__init__()
        self._path = folder and folder / f"caffe.log.INFO.{datetime.now():%Y%m%d-%H%M%S}.{os.getpid()}"
        if self._path:
            with os_errors("write", self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch()
                link = self._path.with_name("caffe.INFO")
                if link.is_symlink():
                    link.unlink()
                if os.name == "posix" and not link.exists():
                    link.symlink_to(self._path.name)

    def emit(self, record: logging.LogRecord) -> None:
        severity = (record.levelno >= logging.WARNING) + (record.levelno >= logging.ERROR)
        text = write(record.getMessage(), f"{record.filename}:{record.lineno}", severity)
        if self._path:
            with os_errors("write", self._path), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(text)
