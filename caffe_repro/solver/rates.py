"""The learning rate: Caffe's seven policies, and the paper's plateau rule."""

import logging
import math

from caffe_repro.proto import schema
from caffe_repro.proto.schema import Message

log = logging.getLogger(__name__)

# Caffe reads a missing one as 0, and then trains with no rate or crashes.
FIELDS_OF_POLICY: dict[str, tuple[str, ...]] = {
    "fixed": (),
    "step": ("gamma", "stepsize"),
    "exp": ("gamma",),
    "inv": ("gamma", "power"),
    "multistep": ("gamma",),
    "poly": ("power",),
    "sigmoid": ("gamma", "stepsize"),
}

_STANDARD_ERRORS_ABOVE_CHANCE = 3


class Schedule:
    def __init__(self, settings: Message):
        self._settings = settings
        self.step = 0  # Caffe's current_step
        self.plateau = Plateau(settings.plateau) if settings.HasField("plateau") else None

    def advance(self, iteration: int) -> float:
        """The rate of this iteration. Call it once for each: multistep takes at most one step per call."""
        settings = self._settings
        base, gamma = settings.base_lr, settings.gamma
        if self.plateau:
            self.step = self.plateau.state.drops
            return base * gamma**self.step
        match settings.lr_policy:
            case "step":
                self.step = iteration // settings.stepsize
            case "multistep" if self.step < len(settings.stepvalue) and iteration >= settings.stepvalue[self.step]:
                self.step += 1
            case "fixed":
                return base
            case "exp":
                return base * gamma**iteration
            case "inv":
                return base * (1 + gamma * iteration) ** -settings.power
            case "poly":
                return base * max(0.0, 1 - iteration / settings.max_iter) ** settings.power
            case "sigmoid":
                return base / (1 + math.exp(min(700.0, -gamma * (iteration - settings.stepsize))))
        return base * gamma**self.step


class Plateau:
    """Drops the rate when validation accuracy stops improving, and ends training at the plateau after the last drop."""

    def __init__(self, options: Message):
        self.options = options
        self.state = schema.PlateauState()

    def observe(self, accuracy: float, epoch: float, chance: float, samples: int) -> None:
        """`chance` is what always naming the commonest class would score on the same samples."""
        state, options = self.state, self.options
        if not state.HasField("waiting_since_epoch"):
            # A deep net can sit at chance for many epochs, and a lower rate would keep it there.
            if accuracy > chance + _STANDARD_ERRORS_ABOVE_CHANCE * math.sqrt(chance * (1 - chance) / samples):
                state.best, state.waiting_since_epoch = accuracy, epoch
        elif accuracy > state.best + options.min_gain:
            state.best, state.waiting_since_epoch = accuracy, epoch
        elif epoch - state.waiting_since_epoch >= options.patience_epochs:
            state.finished = state.drops >= options.max_drops
            if not state.finished:
                state.drops, state.waiting_since_epoch = state.drops + 1, epoch
            outcome = (
                "training ends" if state.finished else f"the rate falls (drop {state.drops} of {options.max_drops})"
            )
            log.info("Accuracy has not passed %.4f for %g epochs: %s", state.best, options.patience_epochs, outcome)
