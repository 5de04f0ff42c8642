"""The training loader alone: images per second from a database, with the paper's jitter and colour shift.

    python tools/benchmark/loader.py LMDB

Beside it, torchvision's usual pipeline in a DataLoader with as many workers, on the same files' bytes.
"""

import argparse
import io
import time
from contextlib import closing
from itertools import count, islice

import torch
from PIL import Image
from torchvision import transforms

from caffe_repro.data import datum
from caffe_repro.data.feed import FeedSetup
from caffe_repro.data.opening import open_records
from caffe_repro.data.parallel import usable_cores
from caffe_repro.fast.precision import choose_device
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.solver.streams import Piece, Streams
from caffe_repro.vgg import paper
from caffe_repro.vgg.nets import train_net_text
from caffe_repro.vgg.variant import Variant

BATCH, WARM_UP, BATCHES = 256, 4, 16


class Stock(torch.utils.data.Dataset):
    def __init__(self, path):
        self.records = open_records(path)
        self.finish = transforms.Compose(
            [transforms.RandomCrop(paper.CROP), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
        )

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(datum.parse(self.records.record(index % len(self.records))).data)).convert("RGB")
        return self.finish(transforms.functional.resize(image, int(torch.randint(*paper.JITTER, ()))))


def images_per_second(batches, scale=1):
    for _ in islice(batches, WARM_UP * scale):
        pass
    start = time.perf_counter()
    return BATCH * sum(1 for _ in islice(batches, BATCHES * scale)) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("--workers", type=int, default=usable_cores())
    options = parser.parse_args()
    scale = max(1, options.workers // 2)
    loader = torch.utils.data.DataLoader(Stock(options.database), BATCH, num_workers=options.workers)
    theirs = images_per_second(iter(loader), scale)

    plan = read_plan(parse_net(train_net_text(Variant("D", scale=paper.JITTER, train_data=options.database))), "TRAIN")
    with closing(Streams(plan, FeedSetup(0, choose_device(None), options.workers, gives_crops=True))) as streams:
        ours = images_per_second(streams.read(Piece([range(n * BATCH, (n + 1) * BATCH)], 1) for n in count()), scale)
    print(f"{options.workers} workers: {ours:.0f} images/s   torchvision {theirs:.0f} images/s   {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
