"""Puts a solver together for a job. Every check that can fail comes before the first step."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import torch

from caffe_repro.data.feed import FeedSetup
from caffe_repro.data.image_feed import ImageFeed
from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.fast import opt_in
from caffe_repro.fast.copies import WeightCopies
from caffe_repro.fast.module import FastNet
from caffe_repro.fast.precision import Precision, choose_precision, is_reduced, wished_precision
from caffe_repro.fast.world import World
from caffe_repro.graph.rewrite import upstream, without_idle_inputs
from caffe_repro.layers.loss import LabelledLayer
from caffe_repro.layers.sources import FedSource
from caffe_repro.net.matching import Match, match_weights
from caffe_repro.net.memory import FLOAT_BYTES
from caffe_repro.net.module import Net
from caffe_repro.net.plan import Plan, plan_net
from caffe_repro.proto import wire
from caffe_repro.proto.schema import Message, enum_name
from caffe_repro.solver.budget import MemoryBudget
from caffe_repro.solver.health import ChanceWatch, warn_of_caffes_wrong_gradients
from caffe_repro.solver.job import Job
from caffe_repro.solver.loop import Solver
from caffe_repro.solver.snapshot_writer import SnapshotWriter
from caffe_repro.solver.start import Start, choose_start
from caffe_repro.solver.streams import Streams
from caffe_repro.solver.training_pass import TrainingPass
from caffe_repro.solver.updates import RULES, Updater
from caffe_repro.solver.validation_pass import ValidationPass, shared_params

log = logging.getLogger(__name__)


def device_name(settings: Message, asked: str | None) -> str | None:
    """None means a GPU if there is one, which also serves `solver_mode: GPU` on a machine without."""
    if asked or (settings.HasField("solver_mode") and enum_name(settings, "solver_mode") == "CPU"):
        return asked or "cpu"
    return f"cuda:{settings.device_id}" if settings.device_id and torch.cuda.is_available() else None


def precision_for(job: Job, device: torch.device) -> Precision:
    if job.options.precision:
        return choose_precision(job.options.precision, device)
    try:
        return wished_precision(job.settings.gpu_precision, device)
    except CaffeReproError as error:
        raise job.solver.origin.at("gpu_precision").error(error.problem, error.hint) from None


@contextmanager
def open_solver(job: Job, world: World) -> Iterator[Solver]:
    options, settings, device = job.options, job.settings, world.device
    precision = precision_for(job, device)
    plan, test_plans = plan_net(without_idle_inputs(job.train)), [plan_net(without_idle_inputs(g)) for g in job.tests]
    _check_trainable(plan, test_plans)
    warn_of_caffes_wrong_gradients(plan)
    budget = MemoryBudget(plan, RULES[settings.type].accumulators, world, options.memory_limit, is_reduced(precision))
    torch.backends.cudnn.benchmark = precision != "fp32"  # training has few shapes, so tuning each one pays

    with ExitStack() as stack:
        starts: list[Start] = []  # the leader's alone: it holds all the weights

        def lead() -> tuple[Message, bool, tuple[str, ...]]:
            stack.enter_context(job.snapshots.claimed())
            starts.append(start := choose_start(job, plan))
            return start.state, start.is_resumed, _inherited_class_names(plan, start.match)

        state, is_resumed, class_names = world.from_leader(lead)
        start = starts.pop() if starts else Start(state, is_resumed, Match(), [], [], [])
        setup = FeedSetup(
            state.run.seed,
            device,
            options.workers or world.cores,
            class_names=class_names,
            allow_upscaling=options.allow_upscaling,
            gives_crops=True,
        )
        streams = stack.enter_context(closing(Streams(plan, setup)))
        class_names = class_names or next((feed.class_names for feed in streams.feeds if feed.class_names), ())
        setup = replace(setup, class_names=class_names)
        test_streams = [stack.enter_context(closing(Streams(test_plan, setup))) for test_plan in test_plans]
        if not class_names:
            for each in test_streams:
                _check_classes_line_up(streams, each)
        # After the data, so that a fault in the user's files is reported alike on every machine.
        world.from_leader(partial(_check_disk, job, plan, state.iter))

        torch.manual_seed(state.run.seed)
        build = partial(FastNet, device=device, precision=precision)
        copies = WeightCopies() if opt_in.wants_triton() and opt_in.runs_kernels(device) else None
        net = build(plan, start.match, copies=copies)
        net.class_names = class_names
        updater = Updater(settings, plan.params, net.param_list, copies=copies)
        updater.load_history(start.history)
        world.copy_from_leader([*net.param_list, *(updater.history if is_resumed else ())])

        tests = []
        for index, test_plan in enumerate(test_plans):
            shared = shared_params(net, test_plan)
            test_net = build(test_plan, _own_weights(test_plan, net, start), shared)
            world.copy_from_leader([t for i, t in enumerate(test_net.param_list) if i not in shared])
            batches = None if settings.test_each_epoch else settings.test_iter[index]
            tests.append(ValidationPass(test_net, test_streams[index], batches, world, budget))

        writer = SnapshotWriter(job.snapshots, net, options.keep, start.superseded, start.abandoned)
        training = TrainingPass(net, streams, world, budget)
        solver = Solver(settings, training, tests, updater, writer, world, state.run.seed, state.run.run_id)
        if is_resumed:
            solver.restore(state)
        solver.listeners.append(ChanceWatch(plan, len(class_names), from_scratch=not start.weight_files))
        del start  # on a GPU, this is a second copy of the weights and the history
        stack.callback(solver.wait_for_snapshot)
        yield solver


def _check_trainable(plan: Plan, test_plans: list[Plan]) -> None:
    for source in (source for each in (plan, *test_plans) for source in each.sources):
        if not isinstance(source, FedSource):
            raise source.error(
                "nothing feeds this layer, so the net cannot be trained",
                hint="use a data layer here; if this is a deploy net, train the file that has the data and the loss",
            )
    if not plan.loss_weights and not any(param.spec.is_statistic for param in plan.params):
        raise plan.graph.origin.error("the train net has no loss layer")


def _check_classes_line_up(training: Streams, test: Streams) -> None:
    """Folders are numbered by their order, which is that of unnamed labels only if they are all there."""
    for seen, named in zip(training.feeds, test.feeds, strict=False):
        if isinstance(seen, ImageFeed) and isinstance(named, ImageFeed) and named.class_names:
            highest = max(seen.records.sampled_labels())
            if highest >= len(named.class_names):
                raise CaffeReproError(
                    f"it has {counted(len(named.class_names), 'class')}, "
                    f"but training has a label {highest} and no names",
                    named.records.path,
                    hint="give both as folders of classes, or both with numbered labels",
                )


def _check_disk(job: Job, plan: Plan, done: int) -> None:
    settings, keep = job.settings, job.options.keep
    weights = plan.param_count * FLOAT_BYTES
    files = (weights * (2 if settings.snapshot_diff else 1), weights * RULES[settings.type].accumulators)
    if max(files) > wire.LARGEST_MESSAGE and not job.snapshots.hdf5:
        raise job.solver.origin.error("its snapshots would pass protobuf's 2 GiB", hint="set snapshot_format: HDF5")
    periodic = max(0, settings.max_iter // settings.snapshot - done // settings.snapshot) if settings.snapshot else 0
    count = periodic + (not settings.snapshot or settings.max_iter % settings.snapshot > 0)
    job.snapshots.check_room(min(count, keep + 1) if keep else count, sum(files))


def _inherited_class_names(plan: Plan, match: Match) -> tuple[str, ...]:
    """The names of loaded weights hold only if the layer that makes the class scores was loaded."""
    scores = [planned.node.bottoms[0] for planned in plan.layers if isinstance(planned.layer, LabelledLayer)]
    weighted = {param.owner for param in plan.params}
    classifiers = [node for node in upstream(plan.graph, scores[-1:]) if node in weighted][-1:]
    return match.class_names if classifiers and classifiers[0].name in match.copied else ()


def _own_weights(test: Plan, train: Net, start: Start) -> Match:
    """For layers that only the test net has."""
    own = {planned.node.name for planned in test.layers if planned.specs} - train.params.keys()
    files = [file for file in start.weight_files if any(layer.name in own for layer in file.layers)]
    return match_weights(test, files, allow_fresh=True, only=own)
