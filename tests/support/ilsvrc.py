"""Miniature archives in the layout of ILSVRC-2012's downloads."""

import io
import tarfile
from pathlib import Path

import cv2
import numpy as np
from scipy.io import savemat

from tests.support.images import picture


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def jpeg(seed):
    return cv2.imencode(".jpg", picture(seed, seed))[1].tobytes()


def write_archives():
    """The devkit's IDs 1, 2 and 3 are Caffe's labels 2, 0 and 1. ID 4 is an inner node of WordNet."""
    synsets = ["n09000000", "n01000000", "n05000000"]
    classes = {f"{s}.tar": tar({f"{s}_{i}.JPEG": jpeg(10 * n + i) for i in (2, 1)}) for n, s in enumerate(synsets)}
    Path("ILSVRC2012_img_train.tar").write_bytes(tar(classes))
    Path("ILSVRC2012_img_val.tar").write_bytes(tar({f"ILSVRC2012_val_{i:08}.JPEG": jpeg(i) for i in (3, 1, 4, 2)}))
    rows = [(number, synset, 0) for number, synset in enumerate(synsets, start=1)] + [(4, "n00000001", 3)]
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("num_children", "O")])[:, None]})
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n3\n1\n"}
    devkit = {f"ILSVRC2012_devkit_t12/data/{name}": data for name, data in files.items()}
    Path("ILSVRC2012_devkit_t12.tar.gz").write_bytes(tar(devkit, "w:gz"))
