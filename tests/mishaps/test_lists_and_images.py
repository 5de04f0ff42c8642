import io
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from caffe_repro.data.opening import open_records

CLEAN = "ant/000.png 0\nbee/001.png 1\ncat/002.png 2\n"


@pytest.fixture
def convert(cli):
    def run(text, *options, code=0):
        Path("list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        shutil.rmtree("db", ignore_errors=True)
        log = cli("make-lmdb", "list.txt", "db", "--root", "train", "--no-shuffle", *options, code=code).err
        assert Path("db").exists() == (code == 0)
        return log

    return run


def records():
    database = open_records("db")
    return [(database.name(index), database.record(index)) for index in range(len(database))]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace("\n", " \n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("/", "\\"),
        "filename label\n" + CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_list_as_people_save_it_gives_the_clean_records(convert, saved):
    convert(CLEAN)
    clean = records()
    log = convert(saved)
    assert records() == clean
    assert ("skipped the header" in log) == str(saved).startswith("filename")
    assert "warning" not in log


@pytest.mark.parametrize("name", ["my photo 1.png", "café_猫.png", "caf\udce9.png"])
def test_any_file_name(convert, name):
    shutil.copy("train/ant/000.png", f"train/{name}")
    convert(f"{name} 3\n".encode(errors="surrogateescape"))
    image, label = open_records("db").read(0)
    assert np.array_equal(image, cv2.imread("train/ant/000.png"))
    assert label == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ant/absent.png 0", 'image "ant/absent.png": cannot read train/ant/absent.png: No such file'),
        ("empty.png 0", "the image file is empty"),
        ("cut.jpg 0", "the image is cut short"),
        ("ant/000.png", "the label is missing"),
        ("2019_a.jpg", "the label is missing"),
        ("ant/000.png fish", 'label "fish" is not an integer'),
    ],
)
@pytest.mark.parametrize("number", [1, 4])
def test_a_faulty_line_is_named(convert, line, message, number):
    Path("train/empty.png").touch()
    Path("train/cut.jpg").write_bytes(encoded(photo(), "JPEG")[:-300])
    error = convert(f"{line}\n{CLEAN}" if number == 1 else CLEAN + line, code=1)
    assert f"list.txt:{number}: " in error
    assert message in error


def test_a_missing_list(cli):
    assert "absent.txt: cannot read: No such file" in cli("make-lmdb", "absent.txt", "db", code=1).err
    assert not Path("db").exists()


def photo():
    rows, columns = np.indices((48, 64))
    return Image.fromarray(np.dstack([rows * 5, columns * 3, rows + columns]).astype(np.uint8))


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, quality=95, **options)
    return buffer.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(photo(), "JPEG", exif=exif)


def transparent():
    image = photo()
    image.putalpha(0)
    return encoded(image, "PNG")


BGR = np.array(photo())[..., ::-1]
ODD_IMAGES = {
    "cmyk.jpg": (encoded(photo().convert("CMYK"), "JPEG"), BGR, 2),
    "png.JPEG": (encoded(photo(), "PNG"), BGR, 0),
    "grey.jpg": (encoded(photo().convert("L"), "JPEG"), np.array(photo().convert("L").convert("RGB")), 1),
    "turned.jpg": (turned(), np.rot90(BGR, -1), 2),
    "deep.png": (cv2.imencode(".png", BGR.astype(np.uint16) * 257)[1].tobytes(), BGR, 0),
    "transparent.png": (transparent(), BGR, 0),
}


@pytest.mark.parametrize("storage", [(), ("--raw",)])
@pytest.mark.parametrize("name", ODD_IMAGES)
def test_odd_images_give_their_true_pixels(convert, name, storage):
    data, expected, mean_error = ODD_IMAGES[name]
    Path("train", name).write_bytes(data)
    log = convert(f"{name} 0", *storage)
    assert np.abs(open_records("db").read(0)[0] - expected.astype(int)).mean() <= mean_error
    assert ("reduced from 16 to 8 bits" in log) == (name == "deep.png")


def test_odd_images_give_caffes_pixels(convert, caffe):
    """JPEG decoders round differently, so those are compared by their mean difference."""
    for name, (data, _, _) in ODD_IMAGES.items():
        Path("train", name).write_bytes(data)
    convert("".join(f"{name} 0\n" for name in ODD_IMAGES), "--raw")
    caffe.tool("convert_imageset", "train/", "list.txt", "theirs")
    for index, name in enumerate(ODD_IMAGES):
        ours, theirs = (open_records(path).read(index)[0].astype(int) for path in ("db", "theirs"))
        assert np.abs(ours - theirs).mean() <= (1 if name.endswith(".jpg") else 0)
