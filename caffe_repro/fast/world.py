"""The processes of one run, and what they tell each other. With one process, all of it is free."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from caffe_repro.data.parallel import usable_cores
from caffe_repro.errors import CaffeReproError
from caffe_repro.fast.precision import choose_device
from caffe_repro.net.memory import host_memory

Result = TypeVar("Result")

RENDEZVOUS_VARIABLE = "CAFFE_REPRO_RENDEZVOUS"  # set by our own launcher; torchrun has its own variables

_LONGEST_WAIT = timedelta(hours=2)  # the others wait while the leader loads weights or tests alone


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # processes on this machine

    @property
    def is_leader(self) -> bool:
        """The one process that logs and writes."""
        return self.rank == 0

    @property
    def cores(self) -> int:
        return max(1, usable_cores() // self.local_size)

    def usable_memory(self) -> int:
        if self.device.type != "cuda":
            return host_memory() // self.local_size
        # What an earlier run in this process left behind would count as used.
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def describe(self) -> str:
        device = self.device
        name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
        return name if self.size == 1 else f"{name}, in {self.size} processes"

    def summed(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gathered(self, value: Result) -> list[Result]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def copy_from_leader(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    def from_leader(self, work: Callable[[], Result]) -> Result:
        """Only the leader does the work, but all get its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_leader:
            try:
                outcome = [work()]
            except CaffeReproError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], CaffeReproError):
            raise outcome[0]
        return outcome[0]


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if launched_size() > 1 else 0


def launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined_world(device_name: str | None) -> Iterator[World]:
    """Joins the other processes, if torchrun or --gpus started any."""
    device, size = choose_device(device_name), launched_size()
    if size > 1 and device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=os.environ.get(RENDEZVOUS_VARIABLE, "env://"),
        timeout=_LONGEST_WAIT,
        rank=launched_rank(),
        world_size=size,
    )
    yield World(device, launched_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    # Not after an error: the others may be waiting in a collective, and this would wait for them.
    dist.destroy_process_group()
