"""Where a run begins: fresh, from weights or from a snapshot. The leader decides, and tells the others."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caffe_repro.errors import CaffeReproError, did_you_mean, some_of
from caffe_repro.net.matching import Match, match_weights
from caffe_repro.net.plan import Plan
from caffe_repro.proto import schema
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Message
from caffe_repro.proto.weights import Weights, read_weights
from caffe_repro.solver.health import warn_of_zero_weights
from caffe_repro.solver.job import Job
from caffe_repro.solver.snapshot_files import Snapshot, load_snapshot
from caffe_repro.solver.updates import RULES
from caffe_repro.vgg.configs import LAYERS_SEEDED_FROM_A

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    state: Message  # a SolverState without history
    is_resumed: bool
    match: Match
    history: list[Floats]
    weight_files: list[Weights]  # test nets take their own extra layers from these
    superseded: list[Path]  # other runs' snapshots, which the user has said to replace
    abandoned: Sequence[Path] = ()  # this run's later ones, which a later --resume must not jump to


def choose_start(job: Job, plan: Plan) -> Start:
    snapshot = _snapshot_to_resume(job, plan)
    state = snapshot.state.header if snapshot else schema.SolverState(iter=0)
    if not state.run.HasField("seed"):
        state.run.seed = job.settings.random_seed if job.settings.random_seed >= 0 else secrets.randbits(31)
        # Caffe's snapshots have no id. Those that lie with the one being resumed are taken to be the same run's.
        in_place = snapshot is not None and snapshot.path.resolve() == job.snapshots.paths(state.iter)[1].resolve()
        state.run.run_id = "" if in_place else secrets.token_hex(8)
    superseded = _other_runs(job, state.run.run_id if snapshot else None)
    if snapshot:
        check_history(job, plan, snapshot)
        log.info("Resuming from %s", snapshot.path)
        later = (path for number, paths in job.snapshots.existing().items() if number > state.iter for path in paths)
        abandoned = [path for path in later if path not in superseded]
        return Start(state, True, snapshot.weights, list(snapshot.state.history), [], superseded, abandoned)

    files, match = _initial_weights(job, plan)
    if files:
        log.info("Copied from %s: %s", some_of(file.path for file in files), ", ".join(match.copied))
        log.info("Starting fresh, from their fillers: %s", ", ".join(match.fresh) or "none")
    warn_of_zero_weights(plan, match.fresh)
    return Start(state, False, match, [], files, superseded)


def _snapshot_to_resume(job: Job, plan: Plan) -> Snapshot | None:
    resume = job.options.resume
    if isinstance(resume, Path):
        return load_snapshot(resume, plan)
    snapshot = job.snapshots.newest_whole(plan) if resume else None
    if resume and not snapshot:
        log.info("there is no snapshot %s_iter_*.solverstate to resume, so the run starts at 0", job.snapshots.prefix)
    return snapshot


def _other_runs(job: Job, run_id: str | None) -> list[Path]:
    others = job.snapshots.of_other_runs(run_id)
    if others and not job.options.force:
        raise CaffeReproError(
            f"another run's snapshots are here: {some_of((path.name for path in others), 2)}",
            job.snapshots.folder,
            hint="give --resume to go on with that run, --out DIR to write elsewhere, or --force to replace them",
        )
    return others


def check_history(job: Job, plan: Plan, snapshot: Snapshot) -> None:
    kind, stored_kind = job.settings.type, snapshot.state.header.run.solver_type
    sizes = [snapshot.weights.values[index].size for index in range(len(plan.params))] * RULES[kind].accumulators
    if stored_kind not in ("", kind) or [array.size for array in snapshot.state.history] != sizes:
        raise CaffeReproError(
            f"its history does not fit a {kind} solver for this net"
            + (f"; it is from a {stored_kind} solver" if stored_kind else ""),
            snapshot.path,
            hint="to start a new run from its weights, give --weights",
        )


def _initial_weights(job: Job, plan: Plan) -> tuple[list[Weights], Match]:
    options = job.options
    weighted = [planned.node.name for planned in plan.layers if planned.specs]
    for name in options.fresh:
        if name not in weighted:
            raise CaffeReproError(f'--fresh: no layer "{name}" has weights', hint=did_you_mean(name, weighted))
    wanted = set(weighted) - set(options.fresh)
    if options.init_from_a:
        if options.weights:
            raise CaffeReproError("give --weights or --init-from-a, not both")
        files = [_net_a(options.init_from_a, plan)]
        wanted &= set(LAYERS_SEEDED_FROM_A)
    else:
        files = [read_weights(path) for path in job.weight_paths()]
    return files, match_weights(plan, files, allow_fresh=True, only=wanted)


def _net_a(path: Path, plan: Plan) -> Weights:
    weights = read_weights(path)
    for names, where in (
        ({planned.node.name for planned in plan.layers}, plan.graph.origin.path),
        ({layer.name for layer in weights.layers}, path),
    ):
        if missing := [name for name in LAYERS_SEEDED_FROM_A if name not in names]:
            raise CaffeReproError(
                f"--init-from-a copies the paper's seven layers, and it has no {some_of(missing)}", where
            )
    return weights
