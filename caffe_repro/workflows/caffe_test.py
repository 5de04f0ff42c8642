"""`caffe test`: the means of a net's outputs over its own data."""

import logging
from contextlib import closing
from itertools import count

from caffe_repro.data.feed import FeedSetup
from caffe_repro.fast.module import FastNet
from caffe_repro.fast.world import World
from caffe_repro.layers.sources import FedSource
from caffe_repro.solver.budget import MemoryBudget
from caffe_repro.solver.caffe_log import output_lines
from caffe_repro.solver.streams import Streams
from caffe_repro.solver.training_pass import Outputs
from caffe_repro.solver.validation_pass import ValidationPass

log = logging.getLogger(__name__)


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

    budget = MemoryBudget(plan, 0, world, None, net.precision == "bf16")
    with closing(Streams(plan, FeedSetup(0, world.device, world.cores, class_names=net.class_names))) as streams:
        test = ValidationPass(net, streams, batches, world, budget, remedy="-each-once")
        log.info("Running for %d iterations.", batches or -(-len(streams.feeds[0]) // streams.sources[0].batch_size))
        scores = test.run(on_batch=log_batch)
    assert scores is not None  # nothing cancels it
    log.info("Loss: %g", scores.loss)
    for line in output_lines(plan, scores.outputs):
        log.info("%s", line)
