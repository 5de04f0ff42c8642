"""A net's source layers, read in step and ahead of need."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from caffe_repro.data.feed import Feed, FeedSetup, PendingBatch
from caffe_repro.data.sampling import derived_seed
from caffe_repro.layers.loss import LabelledLayer
from caffe_repro.layers.sources import FedSource
from caffe_repro.net.plan import Plan
from caffe_repro.net.splitting import even_pieces

_PIECES_AHEAD = 3


@dataclass(frozen=True)
class Piece:
    """Samples that go through the net together."""

    numbers: Sequence[range]  # for each source
    weight: float  # its share of the result
    ends_pass: bool = True


def pieces_of(shares: Sequence[range], largest: int, weight_per_sample: float) -> list[Piece]:
    """One batch, given as each source's sample numbers, in pieces of at most `largest` samples."""
    whole = len(shares[0]) <= largest
    parts = [shares] if whole else list(zip(*(even_pieces(share, largest) for share in shares), strict=True))
    return [Piece(part, len(part[0]) * weight_per_sample, part is parts[-1]) for part in parts]


class Streams:
    def __init__(self, plan: Plan, setup: FeedSetup):
        self.sources = [source for source in plan.sources if isinstance(source, FedSource)]
        self.positions = [0] * len(self.sources)  # how many samples of each have been used
        self.feeds: list[Feed] = []
        for source in self.sources:
            # Sources that are shuffled alike stay aligned, as images and their label maps must.
            own = replace(setup, seed=derived_seed(setup.seed, plan.graph.phase == "TEST"))
            if judge := label_reader(plan, source):
                classes = judge.classes(plan.shapes[judge.node.bottoms[0]])
                own = replace(own, classes=classes, ignored_label=judge.ignored_label)
            self.feeds.append(source.open_feed(own))

    def read(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, dict[str, Tensor]]]:
        pending: deque[tuple[Piece, list[PendingBatch]]] = deque()
        for piece in pieces:
            requests = zip(self.feeds, piece.numbers, strict=True)
            pending.append((piece, [feed.request(numbers) for feed, numbers in requests]))
            if len(pending) > _PIECES_AHEAD:
                yield self._collect(*pending.popleft())
        while pending:
            yield self._collect(*pending.popleft())

    def _collect(self, piece: Piece, batches: list[PendingBatch]) -> tuple[Piece, dict[str, Tensor]]:
        return piece, {
            top.name: tensor
            for source, batch in zip(self.sources, batches, strict=True)
            for top, tensor in zip(source.node.tops, batch(), strict=False)  # a net may leave out the labels
        }

    def advance(self, counts: Iterable[int]) -> None:
        self.positions = [position + count for position, count in zip(self.positions, counts, strict=True)]

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()


def label_reader(plan: Plan, source: FedSource) -> LabelledLayer | None:
    """The layer that compares this source's labels with class scores."""
    labels = source.node.tops[1:2]
    layers = (planned.layer for planned in plan.layers)
    return next((x for x in layers if labels and isinstance(x, LabelledLayer) and x.node.bottoms[1:2] == labels), None)
