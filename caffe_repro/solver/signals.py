"""Signals become requests, which the solver answers between iterations."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

Effect = Literal["stop", "snapshot", "none"]

DEFAULT_EFFECTS: Mapping[str, Effect] = {"SIGINT": "stop", "SIGTERM": "stop", "SIGHUP": "snapshot"}


@dataclass
class Requests:
    stop: bool = False
    snapshot: bool = False


@contextmanager
def signals_into(requests: Requests, effects: Mapping[str, Effect] = DEFAULT_EFFECTS) -> Iterator[None]:
    def handle(number: int, frame: object) -> None:
        effect = effects[signal.Signals(number).name]
        requests.stop |= effect == "stop"
        requests.snapshot |= effect == "snapshot"

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in effects if can_handle and hasattr(signal, name)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
