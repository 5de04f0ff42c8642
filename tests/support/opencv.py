"""OpenCV 4's Caffe importer, the oracle for fork layers. OpenCV 5 lacks it, so it has its own interpreter."""

import subprocess

import numpy as np

_PROGRAM = """
import cv2, numpy as np
net = cv2.dnn.readNetFromCaffe("opencv.prototxt", "opencv.caffemodel")
net.enableWinograd(False)
inputs = np.load("opencv_in.npz")
for name in inputs.files:
    net.setInput(inputs[name], name)
np.save("opencv_out.npy", net.forward())
"""


def opencv_output(python, folder, prototxt, net, inputs):
    """The last layer's top, with the weights of `net`."""
    (folder / "opencv.prototxt").write_text(prototxt)
    net.save(folder / "opencv.caffemodel")
    np.savez(folder / "opencv_in.npz", **inputs)
    subprocess.run([python, "-c", _PROGRAM], cwd=folder, check=True)
    return np.load(folder / "opencv_out.npy")
