"""pycaffe's global switches: the device, the seed and the log."""

import logging
import os
import threading

import torch

from caffe_repro.fast.precision import choose_device, set_tf32
from caffe_repro.layers.registry import LAYER_TYPES
from caffe_repro.solver import glog

_log = logging.getLogger(__name__)

HOST = torch.device("cpu")


class _Mode(threading.local):
    """Each thread has its own, as in Caffe."""

    on_gpu = False
    gpu_number = 0


_mode = _Mode()


def set_mode_cpu() -> None:
    _mode.on_gpu = False


def set_mode_gpu() -> None:
    _mode.on_gpu = torch.cuda.is_available()
    if not _mode.on_gpu:
        _log.warning("set_mode_gpu: torch sees no GPU, so nets run on the CPU")


def set_device(device_id: int) -> None:
    if torch.cuda.is_available():
        choose_device(f"cuda:{device_id}")
    _mode.gpu_number = device_id


def current_device() -> torch.device:
    """Asked before each pass, because a script may change the mode after it has made its nets."""
    if not _mode.on_gpu:
        return HOST
    set_tf32(False)
    return torch.device("cuda", _mode.gpu_number)


def set_random_seed(seed: int) -> None:
    """For fillers, dropout, and the data layers of nets that are made afterwards."""
    torch.manual_seed(seed)


def draw_seed() -> int:
    return int(torch.randint(2**31, ()))


def layer_type_list() -> list[str]:
    return sorted(LAYER_TYPES)


def init_log(level: int = 0, stderr: bool = True) -> None:
    """A level above 0 quiets the solvers. The log always goes to stderr."""
    os.environ["GLOG_minloglevel"] = str(level)  # noqa: SIM112 - glog's spelling


def log(message: str) -> None:
    glog.write(message, "pycaffe:0")
