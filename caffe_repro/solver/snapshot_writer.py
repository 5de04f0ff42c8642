"""Writes snapshots in the background, each whole or not at all."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError
from caffe_repro.files import os_errors
from caffe_repro.net.module import Net, save_weights, to_array
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Message
from caffe_repro.proto.solver_state import StoredState, write_state
from caffe_repro.solver.events import Saved
from caffe_repro.solver.snapshot_files import SnapshotFiles, checksum


class SnapshotWriter:
    def __init__(
        self,
        files: SnapshotFiles,
        net: Net,
        keep: int | None = None,
        superseded: Sequence[Path] = (),
        abandoned: Sequence[Path] = (),
    ):
        """Once there is a new snapshot, `superseded` files are deleted and `abandoned` ones are moved aside."""
        self.files, self._net, self._keep = files, net, keep
        self._superseded, self._abandoned = set(superseded), abandoned
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._pending: Future[Saved] | None = None

    def start(self, header: Message, history: Sequence[Tensor], with_diffs: bool) -> None:
        """Only copies on the device, so training goes straight on. Call `finished(wait=True)` first."""
        params = self._net.param_list
        diffs = [torch.zeros_like(p) if p.grad is None else p.grad for p in params] if with_diffs else []
        copies = [[tensor.detach().clone() for tensor in group] for group in (params, history, diffs)]
        stream = None
        if self._net.device.type == "cuda":
            stream = torch.cuda.Stream(self._net.device)
            stream.wait_stream(torch.cuda.current_stream(self._net.device))
        self._pending = self._thread.submit(self._write, header, copies, stream)

    def finished(self, wait: bool = False) -> Saved | None:
        """The snapshot that has been completed since the last call. Raises what its writing raised."""
        if self._pending is None or not (wait or self._pending.done()):
            return None
        pending, self._pending = self._pending, None
        return pending.result()

    def _write(self, header: Message, copies: list[list[Tensor]], stream: torch.cuda.Stream | None) -> Saved:
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            values, history, diffs = ([to_array(tensor) for tensor in group] for group in copies)
        copies.clear()
        self._check_finite(header.iter, values)
        weights_path, state_path = self.files.paths(header.iter)
        header.learned_net = str(weights_path).encode(errors="replace").decode()
        header.run.weights_checksum = checksum(values)

        staging = self.files.staging
        try:
            save_weights(staging / weights_path.name, self._net.plan, values, self._net.class_names, diffs)
            write_state(staging / state_path.name, StoredState(header, history))
            with os_errors("write", state_path):
                if self._abandoned:
                    self.files.move_aside(self._abandoned, "came after the snapshot that was resumed")
                    self._abandoned = ()
                for path in (weights_path, state_path):  # the state goes last: it marks the snapshot as whole
                    (staging / path.name).replace(path)
        except CaffeReproError as error:
            hint = "earlier snapshots are intact; go on from the newest with --resume"
            raise CaffeReproError(error.problem, weights_path, error.hint or hint) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._delete_old(header.iter)
        return Saved(header.iter, weights_path, state_path)

    def _check_finite(self, iteration: int, values: Sequence[Floats]) -> None:
        for param, array in zip(self._net.plan.params, values, strict=True):
            if not np.isfinite(array).all():
                raise param.owner.origin.error(
                    f"its {param.spec.name} is not finite after iteration {iteration - 1}, so it was not saved",
                    hint="lower the learning rate, or set clip_gradients",
                )

    def _delete_old(self, iteration: int) -> None:
        with os_errors("delete old snapshots", self.files.folder):
            for path in self._superseded - set(self.files.paths(iteration)):
                path.unlink(missing_ok=True)
            self._superseded = set()
            so_far = [files for number, files in self.files.existing().items() if number <= iteration]
            for files in so_far[: -self._keep] if self._keep else ():
                for path in files:
                    path.unlink()
