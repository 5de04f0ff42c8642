"""Forward and backward over one iteration's data, in pieces and across processes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import count

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from caffe_repro.fast import replay
from caffe_repro.fast.world import World
from caffe_repro.net.module import Net
from caffe_repro.net.splitting import inseparable_layer
from caffe_repro.solver.budget import MemoryBudget
from caffe_repro.solver.streams import Piece, Streams, pieces_of

log = logging.getLogger(__name__)

Outputs = dict[str, Tensor]
_WholePass = tuple[Tensor, Outputs, list[Tensor | None]]  # the loss, the outputs and the gradients


class _Objective(nn.Module):
    """The net with its loss as the result, which is the form that DistributedDataParallel wraps."""

    def __init__(self, net: Net):
        super().__init__()
        self.net = net

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Outputs]:
        loss, outputs = self.net.loss_and_outputs(inputs)
        return loss, {name: output.detach() for name, output in outputs.items()}


class TrainingPass:
    def __init__(self, net: Net, streams: Streams, world: World, budget: MemoryBudget):
        self.net, self.streams, self._world = net, streams, world
        self.batch_sizes = [s.batch_size * (1 if s.has_global_batch else world.size) for s in streams.sources]
        self._piece_size = self._choose_piece_size(budget) if streams.sources else 1
        self._objective: nn.Module = _Objective(net)
        if world.size > 1:
            self._objective = DistributedDataParallel(
                self._objective, gradient_as_bucket_view=True, find_unused_parameters=_has_idle_params(net)
            )
        self._pieces: Iterator[tuple[Piece, Outputs]] | None = None
        self.last_inputs: Mapping[str, Tensor] = {}
        # A replay overwrites the gradients, so it cannot add up pieces, nor can it exchange them.
        is_whole = world.size == 1 and all(batch <= self._piece_size for batch in self.batch_sizes[:1])
        replays = is_whole and replay.is_wanted(net.plan, world.device)
        self._replayed = replay.Replayed(self._whole_pass) if replays else None

    def _choose_piece_size(self, budget: MemoryBudget) -> int:
        source, batch, size = self.streams.sources[0], self.batch_sizes[0], self._world.size
        if min(self.batch_sizes) < size:
            raise source.error(f"a batch of {min(self.batch_sizes)} cannot be shared by {size} processes", "batch_size")
        if size > 1 and source.has_global_batch and (blocker := inseparable_layer(self.net.plan)):
            log.warning('layer "%s" sees only its own process\'s share of each batch, as in Caffe', blocker.node.name)
        return budget.piece_size(self.net.plan, source.batch_size, -(-batch // size), training=True)

    def run(self, passes: int, backward: bool = True) -> tuple[Tensor, Outputs]:
        """Adds the gradients of `passes` batches. Returns their mean loss, and the last one's outputs."""
        if self._pieces is None:
            self._pieces = self.streams.read(self._upcoming_pieces(list(self.streams.positions)))
        if self._replayed and backward and passes == 1:
            loss, outputs = self._run_replayed(self._replayed, next(self._pieces)[1])
        else:
            loss, outputs = self._run_pieces(self._pieces, passes, backward)
        self.streams.advance(passes * batch for batch in self.batch_sizes)
        return loss, outputs

    def _run_pieces(
        self, pieces: Iterator[tuple[Piece, Outputs]], passes: int, backward: bool
    ) -> tuple[Tensor, Outputs]:
        losses = []
        for passes_left in reversed(range(passes)):
            results: list[tuple[float, Outputs]] = []
            for piece, inputs in pieces:
                self.last_inputs = inputs
                with self._exchanging(piece.ends_pass and not passes_left), torch.set_grad_enabled(backward):
                    loss, outputs = self._objective(inputs)
                    if piece.weight != 1:
                        loss = loss * piece.weight
                    if loss.requires_grad:
                        loss.backward()
                losses.append(loss.detach())
                results.append((piece.weight, outputs))
                if piece.ends_pass:
                    break
        return losses[0] if len(losses) == 1 else torch.stack(losses).sum() / passes, merged(results)

    def _run_replayed(self, replayed: replay.Replayed[_WholePass], inputs: Outputs) -> tuple[Tensor, Outputs]:
        self.last_inputs = inputs
        loss, outputs, diffs = replayed(inputs)
        for param, diff in zip(self.net.param_list, diffs, strict=True):
            param.grad = diff
        return loss.clone(), outputs  # the loss may be read many iterations later

    def _whole_pass(self, inputs: Outputs) -> _WholePass:
        self.net.zero_grad()
        loss, outputs = self._objective(inputs)
        if loss.requires_grad:
            loss.backward()
        return loss.detach(), outputs, [param.grad for param in self.net.param_list]

    def restart(self) -> None:
        """Forgets what was read ahead, after the positions have been changed."""
        self._pieces = None

    def _exchanging(self, is_last_piece: bool) -> AbstractContextManager[None]:
        """Gradients are exchanged once per iteration, during the last piece's backward pass."""
        if is_last_piece or not isinstance(self._objective, DistributedDataParallel):
            return nullcontext()
        return self._objective.no_sync()

    def _upcoming_pieces(self, starts: list[int]) -> Iterator[Piece]:
        rank, size = self._world.rank, self._world.size
        for done in count():
            # As in Caffe, process r of R takes every R-th sample.
            shares = [
                range(start + done * batch + rank, start + (done + 1) * batch, size)
                for start, batch in zip(starts, self.batch_sizes, strict=True)
            ]
            if shares:
                # Processes are averaged, so a share that is one sample larger must weigh that much more.
                yield from pieces_of(shares, self._piece_size, size / self.batch_sizes[0])
            else:
                yield Piece([], 1.0)


def merged(results: list[tuple[float, Outputs]]) -> Outputs:
    """The outputs of a batch from those of its pieces: means are averaged, and samples are joined."""
    if len(results) == 1:
        return results[0][1]
    total = sum(weight for weight, _ in results)
    return {
        name: torch.cat([outputs[name] for _, outputs in results])
        if first.ndim
        else torch.stack([outputs[name] * (weight / total) for weight, outputs in results]).sum()
        for name, first in results[0][1].items()
    }


def _has_idle_params(net: Net) -> bool:
    """Whether some parameter may get no gradient. Looking for them at each step has a cost."""
    reaches_loss = set(net.plan.loss_weights)
    busy: set[int] = set()
    for planned in reversed(net.plan.layers):
        node = planned.node
        if not reaches_loss.isdisjoint(node.tops):
            busy.update(planned.params)
            # Only a first bottom is sure to get a gradient: a second may be a label or a shape.
            if all(node.definition.propagate_down[:1]):
                reaches_loss.update(node.bottoms[:1])
    return any(param.requires_grad and index not in busy for index, param in enumerate(net.param_list))
