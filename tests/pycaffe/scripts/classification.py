"""Classifies images with a Transformer and with a Classifier."""

import caffe
import numpy as np

caffe.set_mode_cpu()
net = caffe.Net("deploy.prototxt", "deploy.caffemodel", caffe.TEST)
images = [caffe.io.load_image(name) for name in ("large.png", "small.png", "grey.png", "alpha.png")]
mean = np.array([104.0, 117.0, 123.0])

transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
transformer.set_transpose("data", (2, 0, 1))
transformer.set_mean("data", mean)
transformer.set_raw_scale("data", 255)
transformer.set_channel_swap("data", (2, 1, 0))
transformer.set_input_scale("data", 0.02)

out = {}
net.blobs["data"].reshape(1, *net.blobs["data"].data.shape[1:])
for number, image in enumerate(images):
    net.blobs["data"].data[...] = transformer.preprocess("data", image)
    out[f"prob{number}"] = net.forward()["prob"][0].copy()
out["restored"] = transformer.deprocess("data", net.blobs["data"].data)
out["blobs"] = [f"{name} {blob.data.shape}" for name, blob in net.blobs.items()]
out["params"] = [f"{name} {blobs[0].data.shape} {blobs[1].data.shape}" for name, blobs in net.params.items()]

side = net.blobs["data"].width
classifier = caffe.Classifier(
    "deploy.prototxt", "deploy.caffemodel", (side + 5, side + 8), mean, 0.02, raw_scale=255, channel_swap=(2, 1, 0)
)
out["centre"] = classifier.predict(images[:3], oversample=False)
crops = caffe.io.oversample([caffe.io.resize_image(images[0], classifier.image_dims)], classifier.crop_dims)
batch = np.array([transformer.preprocess("data", crop) for crop in crops])
out["ten_crops"] = classifier.forward_all(data=batch)["prob"]
np.savez("results.npz", **out)
