"""Starts one process per GPU on this machine, as torchrun would."""

import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp

from caffe_repro.data.parallel import usable_cores
from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.fast.world import RENDEZVOUS_VARIABLE, launched_size

_SECONDS_TO_LET_OTHERS_FAIL = 5


def launch(count: int | None, device_name: str | None, work: Callable[[], object]) -> None:
    """`work` must be picklable. With device "cpu" the processes share the cores."""
    if count is None or launched_size() > 1:
        work()
        return
    if device_name not in (None, "cpu", "cuda"):
        raise CaffeReproError(f"--gpus cannot go with --device {device_name}", hint="choose with CUDA_VISIBLE_DEVICES")
    if device_name != "cpu" and count > torch.cuda.device_count():
        raise CaffeReproError(
            f"--gpus asks for {count}, and torch sees {counted(torch.cuda.device_count(), 'GPU')}",
            hint="with --device cpu the processes run on the CPU",
        )
    if count == 1:
        work()
        return
    errors = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, Path(folder, "rendezvous").as_uri(), work, errors)
        context = mp.start_processes(_run_rank, arguments, count, join=False)
        leader = context.processes[0].pid
        # The leader tells the others. A terminal's Ctrl-C reaches every process anyway.
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda number, _: os.kill(leader, number))
        try:
            while not context.join(grace_period=_SECONDS_TO_LET_OTHERS_FAIL):
                pass
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as failure:
            if not errors.empty():
                raise errors.get() from None
            if isinstance(failure, mp.ProcessExitedException):
                raise CaffeReproError(str(failure)) from None
            if "out of memory" in str(failure):
                raise MemoryError from None
            raise


def _run_rank(rank: int, count: int, rendezvous: str, work: Callable[[], object], errors: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ[RENDEZVOUS_VARIABLE] = rendezvous
    torch.set_num_threads(max(1, usable_cores() // count))
    try:
        work()
    except CaffeReproError as error:
        errors.put(error)
        raise SystemExit(1) from None
    except KeyboardInterrupt as interrupt:  # torch would take it for success
        errors.put(interrupt)
        raise SystemExit(1) from None
