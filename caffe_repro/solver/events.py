"""What a solver tells those who watch it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Outcome = Literal["finished", "plateau", "stopped"]


@dataclass(frozen=True)
class Started:
    iteration: int
    max_iter: int


@dataclass(frozen=True)
class Trained:
    """The latest iteration whose numbers have reached the host."""

    iteration: int  # counted from 0; the numbers are from before its update
    is_displayed: bool  # the solver's `display` asks for this one
    epoch: float
    samples: int  # used so far, this iteration's included
    rate: float | None  # None for the closing forward pass, which updates nothing
    loss: float  # smoothed over average_loss iterations
    outputs: dict[str, list[float]]


@dataclass(frozen=True)
class RateStepped:
    """The schedule has moved to its next step. Comes before the same iteration's `Trained`."""

    iteration: int
    step: int


@dataclass(frozen=True)
class Testing:
    iteration: int
    net: int


@dataclass(frozen=True)
class Tested:
    iteration: int
    net: int
    epoch: float
    loss: float
    outputs: dict[str, list[float]]


@dataclass(frozen=True)
class Saving:
    """Writing goes on in the background, until `Saved`."""

    iteration: int


@dataclass(frozen=True)
class Saved:
    iteration: int
    weights: Path
    state: Path


@dataclass(frozen=True)
class Ended:
    iteration: int
    outcome: Outcome


Event = Started | Trained | RateStepped | Testing | Tested | Saving | Saved | Ended
Listener = Callable[[Event], None]
