"""`caffe test`: the means of a net's outputs over its own data."""

import logging
from collections.abc import Iterable
from contextlib import closing
from itertools import count
from pathlib import Path

from caffe_repro.data.feed import FeedSetup
from caffe_repro.fast.module import FastNet
from caffe_repro.fast.precision import choose_precision, is_reduced
from caffe_repro.fast.world import World
from caffe_repro.graph.rewrite import without_idle_inputs
from caffe_repro.layers.sources import FedSource
from caffe_repro.net.matching import match_weights
from caffe_repro.net.plan import plan_net
from caffe_repro.net.reading import read_graph
from caffe_repro.proto.weights import read_weights
from caffe_repro.solver.budget import MemoryBudget
from caffe_repro.solver.caffe_log import output_lines
from caffe_repro.solver.streams import Streams
from caffe_repro.solver.training_pass import Outputs
from caffe_repro.solver.validation_pass import ValidationPass

log = logging.getLogger(__name__)


def load_scored_net(
    net: Path, weights: Path, stages: Iterable[str], level: int, world: World, precision: str
) -> FastNet:
    arithmetic = choose_precision(precision, world.device)
    graph = read_graph(net, "TEST", stages, level)
    trimmed = without_idle_inputs(graph)
    plan = plan_net(trimmed if trimmed.nodes else graph)  # a net of nothing but inputs is for `score` to refuse
    return FastNet(plan, match_weights(plan, [read_weights(weights)]), device=world.device, precision=arithmetic)


def score(net: FastNet, world: World, batches: int | None) -> None:
    """Logs the result. With `batches` of None, every record is scored exactly once."""
    plan, numbers = net.plan, count()
    for source in plan.sources:
        if not isinstance(source, FedSource):
            raise source.error(
                "nothing feeds this layer, so there is nothing to score",
                hint="give the net that has data layers, or use caffe-repro evaluate NET WEIGHTS --data PATH",
            )
    if batches is None and not plan.sources:
        raise plan.graph.origin.error("-each-once needs a data layer whose records can be counted")

    def log_batch(outputs: Outputs) -> None:
        number = next(numbers)
        for name, output in outputs.items():
            for value in output.flatten().tolist():
                log.info("Batch %d, %s = %g", number, name, value)

    budget = MemoryBudget(plan, 0, world, None, is_reduced(net.precision))
    with closing(Streams(plan, FeedSetup(0, world.device, world.cores, class_names=net.class_names))) as streams:
        test = ValidationPass(net, streams, batches, world, budget, remedy="-each-once")
        log.info("Running for %d iterations.", batches or -(-len(streams.feeds[0]) // streams.sources[0].batch_size))
        scores = test.run(on_batch=log_batch)
    assert scores is not None  # nothing cancels it
    log.info("Loss: %g", scores.loss)
    for line in output_lines(plan, scores.outputs):
        log.info("%s", line)
