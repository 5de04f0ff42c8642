"""What a source layer hands the solver: batches, by the running numbers of their samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

PendingBatch = Callable[[], list[Any]]  # tensors, or Crops where the setup allows them


@dataclass(frozen=True)
class FeedSetup:
    seed: int
    device: torch.device
    workers: int
    classes: int | None = None  # labels must be below this
    ignored_label: int | None = None
    class_names: tuple[str, ...] = ()  # the model's, if it has any yet
    allow_upscaling: bool = False
    gives_crops: bool = False  # a Net takes them in place of a tensor


class Feed(ABC):
    """Sample n is the same whenever and by whichever process it is asked for."""

    class_names: tuple[str, ...] = ()

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples in an epoch."""

    @abstractmethod
    def request(self, numbers: range) -> PendingBatch:
        """Starts loading. Calling the result waits, and gives one tensor per top, on the device."""

    def close(self) -> None:  # noqa: B027 - most feeds hold nothing
        """Stops any loading."""
