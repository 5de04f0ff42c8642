"""`caffe time`: how long each layer takes, forward and backward. Nothing is updated."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count

import torch
from torch import Tensor

from caffe_repro.data.feed import FeedSetup
from caffe_repro.fast.precision import set_tf32
from caffe_repro.fast.world import World
from caffe_repro.graph.ir import Node, Value
from caffe_repro.layers.sources import Source
from caffe_repro.net.module import Net
from caffe_repro.net.program import reference_step
from caffe_repro.solver.streams import Piece, Streams

log = logging.getLogger(__name__)


def benchmark(net: Net, world: World, iterations: int) -> None:
    """Logs the result."""
    if world.device.type == "cuda":
        set_tf32(False)
    with closing(Streams(net.plan, FeedSetup(0, world.device, world.cores))) as streams:
        passes = _TimedPasses(net, streams, world.device)
        log.info("Performing Forward")
        log.info("Initial loss: %g", passes.forward())
        log.info("Performing Backward")
        passes.backward()
        passes.milliseconds.clear()
        log.info("*** Benchmark begins ***")
        log.info("Testing for %d iterations.", iterations)
        for number in range(1, iterations + 1):
            with passes.timing(number):
                with passes.timing("Forward"):
                    passes.forward()
                with passes.timing("Backward"):
                    passes.backward()
            log.info("Iteration: %d forward-backward time: %g ms.", number, passes.milliseconds[number])

    spent = passes.milliseconds
    log.info("Average time per layer: ")
    for node in net.plan.graph.nodes:
        for way in ("forward", "backward"):
            log.info("%10s\t%s: %g ms.", node.name, way, spent[node, way] / iterations)
    for way in ("Forward", "Backward"):
        log.info("Average %s pass: %g ms.", way, spent[way] / iterations)
    total = sum(spent[number] for number in range(1, iterations + 1))
    log.info("Average Forward-Backward: %g ms.", total / iterations)
    log.info("Total Time: %g ms.", total)
    log.info("*** Benchmark ends ***")


class _TimedPasses:
    """Each layer gets an autograd graph of its own, so that its backward pass can be timed alone."""

    def __init__(self, net: Net, streams: Streams, device: torch.device):
        plan = self._plan = net.plan
        self._device, self._params = device, net.param_list
        self._steps = {p.node: reference_step(plan, p) for p in plan.layers if not isinstance(p.layer, Source)}
        self._first_fed = streams.sources[0].node if streams.sources else None
        sizes = [source.batch_size for source in streams.sources]
        self._batches = streams.read(Piece([range(n * size, (n + 1) * size) for size in sizes], 1) for n in count())
        self._zeros = {value: torch.zeros(plan.shapes[value], device=device) for value in plan.inputs.values()}
        self._graphs: list[tuple[Node, list[Tensor], list[Tensor]]] = []
        self.milliseconds: defaultdict[object, float] = defaultdict(float)

    @contextmanager
    def timing(self, key: object) -> Iterator[None]:
        start = self._clock()
        yield
        self.milliseconds[key] += 1000 * (self._clock() - start)

    def _clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def forward(self) -> Tensor:
        """Returns the loss."""
        values: dict[Value, Tensor] = dict(self._zeros)
        if self._first_fed:
            with self.timing((self._first_fed, "forward")):
                values |= {self._plan.inputs[name]: batch for name, batch in next(self._batches)[1].items()}
        for node, step in self._steps.items():
            bottoms = [
                values[bottom].detach().requires_grad_(self._gets_diff(bottom, values)) for bottom in step.bottoms
            ]
            params = [self._params[index] for index in step.params]
            with self.timing((node, "forward")):
                tops = [top.to(self._device) for top in step.compute(bottoms, params)]
            values.update(zip(step.tops, tops, strict=True))
            self._graphs.append((node, _differentiable(tops), _differentiable([*bottoms, *params])))
        terms = (values[top].detach().sum() * weight for top, weight in self._plan.loss_weights.items())
        return sum(terms, torch.zeros((), device=self._device))

    def _gets_diff(self, value: Value, values: dict[Value, Tensor]) -> bool:
        return values[value].requires_grad or self._plan.graph.header.force_backward

    def backward(self) -> None:
        while self._graphs:
            node, tops, operands = self._graphs.pop()
            if tops:
                diffs = [torch.ones_like(top) for top in tops]
                with self.timing((node, "backward")):
                    torch.autograd.grad(tops, operands, diffs, allow_unused=True)


def _differentiable(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]
