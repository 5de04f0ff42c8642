import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from caffe_repro import load_net
from caffe_repro.net.reading import read_plan
from caffe_repro.proto import schema
from tests.conftest import unavailable
from tests.support.oracle import relative_error

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def normalised(bgr):
    return (bgr.flip(1) / 255 - MEAN) / STD


def pixels(*shape):
    return torch.tensor(np.random.default_rng(0).integers(0, 256, shape), dtype=torch.float32)


@pytest.mark.parametrize(("config", "batch_norm", "suffix"), [("A", True, ".pth"), ("E", False, ".safetensors")])
def test_a_checkpoint_gives_the_sources_outputs_borders_included(cli, config, batch_norm, suffix):
    torch.manual_seed(0)
    slim = [width if width == "M" else width // 16 for width in torchvision.models.vgg.cfgs[config]]
    features = torchvision.models.vgg.make_layers(slim, batch_norm)
    widths = ((32 * 4, 256), (256, 256), (256, 5))
    classifier = nn.Sequential(*(m for pair in widths for m in (nn.Linear(*pair), nn.ReLU(), nn.Dropout())))[:-2]
    source = nn.ModuleDict({"features": features, "classifier": classifier})
    features(torch.randn(4, 3, 64, 64))  # gives batch normalisation some statistics
    (torch.save if suffix == ".pth" else safetensors.torch.save_file)(source.eval().state_dict(), f"slim{suffix}")

    cli("import-weights", f"slim{suffix}", "--out", "out")
    images = pixels(2, 3, 64, 64)
    blobs = load_net("out/slim_deploy.prototxt", "out/slim.caffemodel").blobs(images)
    assert relative_error(blobs["pool5"], features(normalised(images))) < 1e-5
    assert relative_error(blobs["fc8"], classifier(features(normalised(images)).flatten(1))) < 1e-5
    assert "--force" in cli("import-weights", f"slim{suffix}", "--out", "out", code=1).err


class RunsCode:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_other_files_are_refused_and_never_run(cli):
    torch.save({"features.0.weight": RunsCode()}, "code.pth")
    torch.save(nn.Linear(2, 2).state_dict(), "other.pth")
    assert "not a PyTorch state dict" in cli("import-weights", "code.pth", code=1).err
    assert "not a torchvision or timm VGG" in cli("import-weights", "other.pth", code=1).err
    assert "neither a file nor the name" in cli("import-weights", "absent.pth", code=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["code.pth", "other.pth"]


def test_timms_vgg_16(cli, caffe, shared):
    import timm

    try:
        source = timm.create_model("hf-hub:timm/vgg16.tv_in1k", pretrained=True).eval()
    except OSError as error:
        unavailable(f"needs timm/vgg16.tv_in1k: {error}")
    cli("import-weights", "timm/vgg16.tv_in1k")
    files, images = ("vgg16.tv_in1k_deploy.prototxt", "vgg16.tv_in1k.caffemodel"), pixels(1, 3, 224, 224)
    np.save("images.npy", images)
    theirs = caffe.script(f"""
        net = caffe.Net(*{files}, caffe.TEST)
        net.blobs["data"].reshape(1, 3, 224, 224)
        out["fc8"] = net.forward(data=np.load("images.npy"), blobs=["fc8"])["fc8"]
    """)["fc8"]
    with torch.no_grad():
        expected, ours = source(normalised(images)).numpy(), load_net(*files).blobs(images)["fc8"].numpy()
    print("logits:", np.abs(ours - expected).max(), np.abs(theirs - expected).max())
    assert max(np.abs(ours - expected).max(), np.abs(theirs - expected).max()) < 1e-3

    with tarfile.open(shared / "data/imagenet-100.tar") as archive:
        archive.extractall(filter="data")
    result = json.loads(cli("evaluate", *files, "--data", "imagenet-100/list.txt", "--method", "center", "--json").out)
    assert abs(result["top1_wrong"] - 18) <= 1
    assert abs(result["top5_wrong"] - 3) <= 1
    assert "n01440764 tench" in cli("classify", *files, "imagenet-100/images/n01440764.JPEG", "--top", 1).out


def test_a_full_size_file_in_the_authors_old_format(shared):
    """V1 layers with legacy 4-D blobs, written by protobuf itself."""
    deploy = shared / "corpus/nets/vgg16.prototxt"
    layers = [planned for planned in read_plan(deploy).layers if planned.specs]
    with Path("old.caffemodel").open("wb") as file:
        for number, planned in enumerate(layers):
            layer = schema.V1LayerParameter(name=planned.node.name)
            for spec in planned.specs:
                dims = (1,) * (4 - len(spec.shape)) + spec.shape
                blob = layer.blobs.add(**dict(zip(("num", "channels", "height", "width"), dims, strict=True)))
                row = schema.BlobProto(data=np.arange(np.prod(spec.shape[1:], dtype=int)) + number).SerializeToString()
                blob.MergeFromString(row * spec.shape[0])
            file.write(schema.NetParameter(layers=[layer]).SerializeToString())

    net = load_net(deploy, "old.caffemodel")
    assert Path("old.caffemodel").stat().st_size > 553e6
    for number, (weight, bias) in enumerate(net.params.values()):
        assert torch.equal(weight[-1].flatten(), torch.arange(weight[0].numel()) + float(number))
        assert (bias == number).all()
