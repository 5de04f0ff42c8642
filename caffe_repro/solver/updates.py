"""Caffe's update rules, each over many tensors at once. The rate is inside the momentum, unlike torch.optim's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from caffe_repro.fast.copies import WeightCopies
from caffe_repro.net.params import Param
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Message

Tensors = list[Tensor]


def _sgd(settings: Message, rate: float, iteration: int, diffs: Tensors, velocity: Tensors) -> None:
    torch._foreach_mul_(velocity, settings.momentum)
    torch._foreach_add_(velocity, diffs, alpha=rate)
    torch._foreach_copy_(diffs, velocity)


def _nesterov(settings: Message, rate: float, iteration: int, diffs: Tensors, velocity: Tensors) -> None:
    torch._foreach_mul_(diffs, rate)
    torch._foreach_mul_(velocity, settings.momentum)
    torch._foreach_add_(velocity, diffs)
    torch._foreach_add_(diffs, velocity, alpha=settings.momentum)


def _adagrad(settings: Message, rate: float, iteration: int, diffs: Tensors, squares: Tensors) -> None:
    torch._foreach_addcmul_(squares, diffs, diffs)
    _divide_by_root(diffs, squares, settings.delta, rate)


def _rmsprop(settings: Message, rate: float, iteration: int, diffs: Tensors, squares: Tensors) -> None:
    _average_squares(squares, diffs, settings.rms_decay)
    _divide_by_root(diffs, squares, settings.delta, rate)


def _adadelta(settings: Message, rate: float, iteration: int, diffs: Tensors, squares: Tensors, steps: Tensors) -> None:
    _average_squares(squares, diffs, settings.momentum)
    ratios = torch._foreach_add(steps, settings.delta)
    torch._foreach_div_(ratios, torch._foreach_add(squares, settings.delta))
    torch._foreach_sqrt_(ratios)
    torch._foreach_mul_(diffs, ratios)
    _average_squares(steps, diffs, settings.momentum)
    torch._foreach_mul_(diffs, rate)


def _adam(settings: Message, rate: float, iteration: int, diffs: Tensors, means: Tensors, squares: Tensors) -> None:
    torch._foreach_lerp_(means, diffs, 1 - settings.momentum)
    _average_squares(squares, diffs, settings.momentum2)
    correction = math.sqrt(1 - settings.momentum2 ** (iteration + 1)) / (1 - settings.momentum ** (iteration + 1))
    torch._foreach_copy_(diffs, means)
    _divide_by_root(diffs, squares, settings.delta, rate * correction)  # delta meets the uncorrected root


def _average_squares(average: Tensors, values: Tensors, decay: float) -> None:
    torch._foreach_mul_(average, decay)
    torch._foreach_addcmul_(average, values, values, 1 - decay)


def _divide_by_root(diffs: Tensors, squares: Tensors, delta: float, rate: float) -> None:
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, delta)
    torch._foreach_div_(diffs, roots)
    torch._foreach_mul_(diffs, rate)


class Rule(NamedTuple):
    turn_into_step: Callable[..., None]  # replaces the gradients with what to subtract from the weights
    accumulators: int


RULES = {
    "SGD": Rule(_sgd, 1),
    "Nesterov": Rule(_nesterov, 1),
    "AdaGrad": Rule(_adagrad, 1),
    "RMSProp": Rule(_rmsprop, 1),
    "AdaDelta": Rule(_adadelta, 2),
    "Adam": Rule(_adam, 2),
}


@dataclass(frozen=True)
class _Group:
    lr_mult: float
    decay_mult: float
    indices: list[int]


class Updater:
    """Applies accumulated gradients. It never makes the host wait for the device."""

    def __init__(
        self,
        settings: Message,
        params: Sequence[Param],
        tensors: Sequence[Tensor],
        keep_steps: bool = False,
        copies: WeightCopies | None = None,
    ):
        """With `keep_steps`, each `.grad` ends up holding the step that was taken, as Caffe's diffs do."""
        self._settings, self._tensors, self._rule = settings, tensors, RULES[settings.type]
        self._copies = copies.by_weight if copies else {}
        self._accumulators = [[torch.zeros_like(t) for t in tensors] for _ in range(self._rule.accumulators)]
        by_multipliers: dict[tuple[float, float], list[int]] = {}
        for index, param in enumerate(params):
            if param.lr_mult:
                by_multipliers.setdefault((param.lr_mult, param.decay_mult), []).append(index)
        self._groups = [_Group(*multipliers, indices) for multipliers, indices in by_multipliers.items()]
        self._in_one_pass = (
            settings.type in ("SGD", "Nesterov")
            and settings.regularization_type == "L2"
            and settings.momentum > 0
            and not (keep_steps or settings.snapshot_diff)
        )

    @property
    def history(self) -> Tensors:
        """In the order of a solverstate."""
        return [tensor for accumulator in self._accumulators for tensor in accumulator]

    def load_history(self, arrays: Sequence[Floats]) -> None:
        for tensor, stored in zip(self.history, arrays, strict=False):
            tensor.copy_(torch.from_numpy(stored).view_as(tensor))

    @torch.no_grad()
    def apply(self, rate: float, iteration: int) -> None:
        settings, scale = self._settings, self._gradient_scale()
        for group in self._groups:
            weights = [self._tensors[index] for index in group.indices]
            diffs = [_gradient_of(weight) for weight in weights]
            history = [[accumulator[index] for index in group.indices] for accumulator in self._accumulators]
            local_rate, decay = rate * group.lr_mult, settings.weight_decay * group.decay_mult
            if self._in_one_pass and local_rate > 0:
                self._fused_sgd(weights, diffs, history[0], scale * local_rate, decay * local_rate)
                continue
            torch._foreach_mul_(diffs, scale)
            if decay:
                is_l1 = settings.regularization_type == "L1"
                torch._foreach_add_(diffs, torch._foreach_sign(weights) if is_l1 else weights, alpha=decay)
            self._rule.turn_into_step(settings, local_rate, iteration, diffs, *history)
            torch._foreach_sub_(weights, diffs)
            for weight in filter(self._copies.__contains__, weights):
                self._copies[weight].copy_(weight)

    def _gradient_scale(self) -> Tensor:
        """Clipping sees the sum over iter_size passes, before it is averaged and before decay."""
        settings = self._settings
        diffs = [tensor.grad for tensor in self._tensors if tensor.grad is not None]
        scale = torch.full((), 1 / settings.iter_size, device=self._tensors[0].device if self._tensors else None)
        if settings.clip_gradients >= 0 and diffs:
            norm = torch.linalg.vector_norm(torch.stack(_norms(diffs)))
            scale *= torch.where(norm > settings.clip_gradients, settings.clip_gradients / norm, 1.0)
        return scale

    def _fused_sgd(self, weights: Tensors, diffs: Tensors, velocity: Tensors, factor: Tensor, decay: float) -> None:
        """Torch's one-pass kernel gives Caffe's rule if the rate goes into the gradient and its own rate is 1."""
        momentum, nesterov = self._settings.momentum, self._settings.type == "Nesterov"
        stock = []
        for operands in zip(weights, diffs, velocity, strict=True):
            if (copy := self._copies.get(operands[0])) is None:
                stock.append(operands)
            else:
                from caffe_repro.fast.kernels import update

                update.sgd(*operands, copy, factor, decay, momentum, nesterov)
        if not stock:
            return
        weights, diffs, velocity = map(list, zip(*stock, strict=True))
        sgd(
            weights,
            diffs,
            list(velocity),
            fused=True,
            grad_scale=factor.reciprocal(),
            weight_decay=decay,
            momentum=momentum,
            lr=1.0,
            dampening=0.0,
            nesterov=nesterov,
            maximize=False,
        )


def _norms(diffs: Tensors) -> Tensors:
    if diffs[0].is_cuda:
        return list(torch._foreach_norm(diffs))
    # On the CPU torch adds up a whole tensor in one float32, which loses digits on fc6's 100 million values.
    return [torch.linalg.vector_norm(diff, dim=-1).square().sum().sqrt() for diff in diffs]


def _gradient_of(weight: Tensor) -> Tensor:
    """A parameter that reaches no loss is still decayed."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
