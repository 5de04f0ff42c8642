"""Says why a run is not learning, and what to try."""

import logging
import math
from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError, some_of
from caffe_repro.layers.loss import SoftmaxWithLoss
from caffe_repro.net.module import Net
from caffe_repro.net.plan import Plan
from caffe_repro.solver import events

log = logging.getLogger(__name__)

_FAIR_START_ITERATIONS = 200
_SHORTEST_RUN_TO_JUDGE = 40
_NEAR_CHANCE = 0.02  # relative
_READ_THEIR_TOP_BACKWARD = ("Sigmoid", "TanH", "Softmax", "Exp", "ELU", "LRN", "MVN")
_CHANGE_SIGNS = ("BatchNorm", "Scale", "Bias", "Power", "MVN", "BN")


@torch.no_grad()
def divergence_error(net: Net, inputs: Mapping[str, Tensor] | None, iteration: int, loss: float) -> CaffeReproError:
    """With the iteration's own inputs, names the first layer whose output is not finite."""
    problem = f"the loss is {loss} at iteration {iteration}, so training stopped and these weights were not saved"
    hint = "lower the learning rate (--lr), or set clip_gradients in the solver"
    graph = net.plan.graph
    values = net.compute(inputs, graph.producers) if inputs is not None else {}
    for value, node in graph.producers.items():
        if value in values and not values[value].isfinite().all():
            return node.origin.error(f"{problem}; this layer's output is the first that is not finite", hint)
    return CaffeReproError(problem, graph.origin.path, hint)


def warn_of_zero_weights(plan: Plan, fresh: list[str]) -> None:
    names = [
        p.owner.name for p in plan.params if p.spec.name == "weight" and p.starts_at_zero and p.owner.name in fresh
    ]
    if names:
        log.warning(
            "these layers start at all zeros, and may never learn; give them a weight_filler: %s", some_of(names)
        )


def warn_of_caffes_wrong_gradients(plan: Plan) -> None:
    """Caffe trains these nets too, but to other weights."""
    graph, names = plan.graph, []
    for node in graph.nodes:
        if node.is_in_place():
            before = graph.producers[node.bottoms[0]]
            loses_signs = before.type == "ReLU" and before.is_in_place() and node.type in _CHANGE_SIGNS
            if loses_signs or before.type in _READ_THEIR_TOP_BACKWARD:
                names.append(f"{before.name} by {node.name}")
    if names:
        log.warning(
            "these tops are overwritten in place, which corrupts Caffe's gradient; ours is the true one: %s",
            some_of(names),
        )


class ChanceWatch:
    """A listener that speaks once, if the loss is still that of guessing after a fair start."""

    def __init__(self, plan: Plan, classes_in_data: int, from_scratch: bool):
        self._plan, self._from_scratch = plan, from_scratch
        losses = [p for p in plan.layers if any(p.loss_weights)]
        self._levels: dict[int, float] = {}  # the loss of guessing, by the number of classes guessed among
        if len(losses) == 1 and isinstance(layer := losses[0].layer, SoftmaxWithLoss):
            counts = {layer.classes(plan.shapes[layer.node.bottoms[0]]), classes_in_data}
            self._levels = {count: losses[0].loss_weights[0] * math.log(count) for count in counts if count > 1}
        self._recent: deque[float] = deque(maxlen=10)

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Trained):
            self._recent.append(event.loss)
            if event.iteration >= _FAIR_START_ITERATIONS and event.epoch >= 1:
                self._judge(event.iteration)
        elif isinstance(event, events.Ended) and event.iteration >= _SHORTEST_RUN_TO_JUDGE and self._recent:
            self._judge(event.iteration)

    def _judge(self, iteration: int) -> None:
        loss = sum(self._recent) / len(self._recent)
        for classes, level in self._levels.items():
            if abs(loss - level) < _NEAR_CHANCE * level:
                message = "after %d iterations the loss is still ln(%d) = %.3f, which is chance; %s"
                log.warning(message, iteration, classes, level, self._cure())
        self._levels = {}

    def _cure(self) -> str:
        weights = [param for param in self._plan.params if param.spec.name == "weight" and self._from_scratch]
        if any(param.starts_at_zero for param in weights):
            return "give every layer a weight_filler"
        if any(param.spec.filler is not None and param.spec.filler.type == "gaussian" for param in weights):
            return (
                "small Gaussian weights starve a deep or narrow net of signal: use the xavier filler "
                "(gen-prototxt --init glorot), or seed it with --init-from-a"
            )
        return "a deep net may just need longer; otherwise lower the rate (--lr), and check the labels"
