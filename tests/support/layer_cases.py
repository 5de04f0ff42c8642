"""For each layer type, a way to add one with random options to a sketch."""

import math

from tests.support.random_nets import Sketch

CASES = {}
# The other stock types, with what each is checked against and where.
CHECKED_OTHERWISE = {
    "Clip": ("its formula", "test_beyond_release.py"),
    "Swish": ("its formula", "test_beyond_release.py"),
    "Data": ("Caffe", "test_sources.py"),
    "HDF5Data": ("Caffe", "test_sources.py"),
    "HDF5Output": ("Caffe", "test_sources.py"),
    "ImageData": ("Caffe", "test_sources.py"),
    "Input": ("Caffe", "test_against_caffe.py"),
    "MemoryData": ("Caffe", "test_sources.py"),
    "Parameter": ("Caffe, with gradients", "test_against_caffe.py"),
    "Python": ("Caffe, with gradients", "test_python_layer.py"),
    "WindowData": ("Caffe (shapes)", "test_sources.py"),
}


def case(*type_names):
    def add(draw):
        CASES.update({name: lambda sketch, name=name: draw(sketch, name) for name in type_names})
        return draw

    return add


def one_layer(type_name, seed):
    sketch = Sketch(f"{type_name} {seed}")
    sketch.grow(CASES[type_name])
    return sketch.finish()


def small_graph(seed):
    sketch = Sketch(f"graph {seed}", is_graph=True)
    sketch.fresh(sketch.shape(4, 4))
    common = ["Convolution", "Pooling", "ReLU", "Eltwise", "Concat", "BatchNorm", "Scale", "InnerProduct"] * 3
    for _ in range(sketch.between(3, 8)):
        sketch.grow(CASES[sketch.pick(*CASES, *common)])
    return sketch.finish()


@case("AbsVal", "BNLL", "Sigmoid", "TanH")
def _plain(s, name):
    s.add(name, [s.take(0)], loss_weight=[0.5] if s.chance(0.2) else None)


@case("ReLU")
def _relu(s, name):
    s.add(name, [s.take(0)], relu_param={"negative_slope": s.maybe(0.1, -0.5, 2)})


@case("PReLU")
def _prelu(s, name):
    s.add(name, [s.take(2, 4)], prelu_param={"channel_shared": s.maybe(True, False)})


@case("ELU")
def _elu(s, name):
    s.add(name, [s.take(0)], elu_param={"alpha": s.maybe(0, 0.3, 2)})


@case("Threshold")
def _threshold(s, name):
    s.add(name, [s.take()], is_last=True, threshold_param={"threshold": s.maybe(0.5, -1)})


@case("Power")
def _power(s, name):
    power = s.maybe(0, 2, 3, 0.5, -1.5)
    if power in (None, 0, 2):
        s.add(name, [s.take(0)], power_param={"power": power, "scale": s.maybe(0, -0.5), "shift": s.maybe(-1, 0.3)})
    else:
        options = {"power": power, "scale": s.maybe(0, 0.5), "shift": 0.3}
        s.add(name, [s.take(0, positive=True)], power_param=options)


@case("Exp", "Log")
def _with_base(s, name):
    options = {"base": s.maybe(-1, 2, 0.5), "scale": s.maybe(0.3, 1.5), "shift": s.maybe(0.7)}
    s.add(name, [s.take(0, positive=name == "Log")], **{f"{name.lower()}_param": options})


@case("Dropout")
def _dropout(s, name):
    s.add(name, [s.take()], phase="TEST", dropout_param={"dropout_ratio": s.maybe(0.2)})


def _per_axis(s, field, stem, axes, low, high, required=False):
    form = s.pick("one", "each", *["pair"] * (axes == 2 and bool(stem)), *["none"] * (not required))
    if form == "pair":
        return {f"{stem}_h": s.between(low, high), f"{stem}_w": s.between(low, high)}
    return {field: [s.between(low, high) for _ in range({"one": 1, "each": axes, "none": 0}[form])]}


def _learning_rates(s, count):
    return [{"lr_mult": s.pick(0, 1, 2)} for _ in range(s.between(1, count))] if s.chance(0.2) else None


@case("Convolution", "Deconvolution", "Im2col")
def _sliding(s, name):
    bottom = s.take(4, 4) if s.chance(0.6) else s.take(3 if name == "Im2col" else 2, 6)
    axis = None if s.chance(0.7) else s.between(0, len(bottom.shape) - 1 - (name == "Im2col"))
    channels, axes = bottom.shape[1 if axis is None else axis], len(bottom.shape) - 1 - (1 if axis is None else axis)
    largest = 3 if axes < 3 else 2
    options = {
        "axis": axis,
        **_per_axis(s, "kernel_size", "kernel", axes, 1, largest, required=True),
        **_per_axis(s, "stride", "stride", axes, 1, largest),
        **_per_axis(s, "pad", "pad", axes, 0, largest - 1),
        **_per_axis(s, "dilation", None, axes, 1, 2),
        "force_nd_im2col": s.maybe(axes > 0),
    }
    if name == "Im2col":
        s.add(name, [bottom], convolution_param=options)
        return
    group = s.pick(*(group for group in range(1, 4) if channels % group == 0))
    options |= {"num_output": group * s.between(1, 2), "group": group, "bias_term": s.maybe(False)}
    bottoms = [bottom, s.like(bottom.shape)] if s.chance(0.15) else [bottom]
    s.add(name, bottoms, len(bottoms), convolution_param=options, param=_learning_rates(s, 1))


@case("InnerProduct")
def _inner_product(s, name):
    bottom = s.take(2)
    options = {"num_output": s.between(1, 4), "axis": s.maybe(s.axis_of(bottom)), "transpose": s.maybe(True)}
    if s.chance(0.7):
        options["bias_term"] = s.maybe(False)
        s.add(name, [bottom], inner_product_param=options, param=_learning_rates(s, 1))
        return
    shared = f"shared{len(s.layers)}"
    s.add(name, [bottom], inner_product_param=options, param={"name": shared})
    options = options | {"transpose": s.maybe(True)}
    s.add(name, [s.like(bottom.shape)], inner_product_param=options, param={"name": shared, "share_mode": "PERMISSIVE"})


@case("Embed")
def _embed(s, name):
    options = {"input_dim": 4, "num_output": s.between(1, 3), "bias_term": s.maybe(False)}
    s.add(name, [s.integers(4, s.shape(0, 3))], embed_param=options)


@case("Pooling")
def _pooling(s, name):
    bottom, method = s.take(4, 4), s.pick(None, "MAX", "AVE", "AVE")
    sizes = {"kernel": (s.between(1, 4), s.between(1, 4)), "stride": (s.between(1, 3), s.between(1, 3))}
    sizes["pad"] = tuple(s.pick(0, s.between(0, min(sizes["kernel"]) - 1)) for _ in "hw")
    options = {}
    for stem, (height, width) in sizes.items():
        plain = {"kernel_size" if stem == "kernel" else stem: height}
        options |= plain if s.chance(0.5) else {f"{stem}_h": height, f"{stem}_w": width}
    options = {"pool": method, **({"global_pooling": True} if s.chance(0.15) else options)}
    tops = 1 if method == "AVE" else s.pick(1, 2)
    steps = [options.get("stride", options.get(f"stride_{side}", 1)) for side in "hw"]
    kernels = [options.get("kernel_size", options.get(f"kernel_{side}", 1)) for side in "hw"]
    # A window outside the image gives -FLT_MAX or NaN, and Caffe's backward pass then writes out of bounds.
    may_be_empty = any(
        step > kernel and (side - 1) % step >= kernel
        for step, kernel, side in zip(steps, kernels, bottom.shape[2:], strict=True)
    )
    s.add(name, [bottom], tops, is_last=may_be_empty, pooling_param=options)


@case("SPP")
def _spp(s, name):
    bottom = s.like((s.between(1, 2), s.between(1, 2), s.between(4, 9), s.between(4, 9)))
    s.add(name, [bottom], spp_param={"pyramid_height": s.between(1, 3), "pool": s.maybe("AVE")})


@case("LRN")
def _lrn(s, name):
    options = {"local_size": s.maybe(1, 3, 7), "alpha": s.maybe(0.1), "beta": s.maybe(0.5, 1.2), "k": s.maybe(2)}
    s.add(name, [s.take(4, 4)], lrn_param={**options, "norm_region": s.maybe("WITHIN_CHANNEL")})


@case("BatchNorm")
def _batch_norm(s, name):
    eps = s.pick(0.01, 0.5) if s.is_graph else s.maybe(0.01)  # a graph can make a channel constant
    options = {"use_global_stats": s.maybe(True, False), "moving_average_fraction": s.maybe(0.5), "eps": eps}
    s.add(name, [s.take(2)], batch_norm_param=options)


@case("MVN")
def _mvn(s, name):
    eps = s.pick(0.01, 0.5) if s.is_graph else s.maybe(0.01, 0.5)
    options = {"normalize_variance": s.maybe(False), "across_channels": s.maybe(True), "eps": eps}
    s.add(name, [s.take(s.pick(2, 4), 4)], mvn_param=options)


@case("Softmax")
def _softmax(s, name):
    bottom = s.take(2)
    s.add(name, [bottom], softmax_param={"axis": s.maybe(s.axis_of(bottom))})


@case("Eltwise")
def _eltwise(s, name):
    first, operation = s.take(0), s.pick(None, "SUM", "PROD", "MAX")
    bottoms = [first, *(s.like(first.shape) for _ in range(s.between(1, 3)))]
    coeff = [s.pick(1, -1, 0.5) for _ in bottoms] if operation != "PROD" and s.chance(0.5) else None
    s.add(name, bottoms, eltwise_param={"operation": operation, "coeff": coeff})


@case("Scale", "Bias")
def _broadcasting(s, name):
    bottom = s.take(2)
    axis = s.maybe(s.axis_of(bottom))
    rest = bottom.shape[1 if axis is None else axis :]
    count = s.between(0, len(rest))
    options = {"axis": axis, "num_axes": s.maybe(count, -1), "bias_term": s.maybe(True) if name == "Scale" else None}
    s.add(name, [bottom, *[s.like(rest[:count]) for _ in range(s.pick(0, 1))]], **{f"{name.lower()}_param": options})


@case("Reduction")
def _reduction(s, name):
    bottom = s.take()
    options = {
        "operation": s.maybe("ASUM", "SUMSQ", "MEAN"),
        "axis": s.maybe(s.axis_of(bottom)),
        "coeff": s.maybe(-0.3),
    }
    s.add(name, [bottom], reduction_param=options)


def _axis_option(s, bottom, old_name):
    axis = s.axis_of(bottom)
    form = s.pick("axis", "default", *[old_name] * (axis >= 0))
    return (1, {}) if form == "default" else (axis % len(bottom.shape), {form: axis})


@case("Concat")
def _concat(s, name):
    first = s.take(2)
    axis, options = _axis_option(s, first, "concat_dim")
    sides = [s.pick(1, 2, first.shape[axis]) for _ in range(s.between(0, 2))]
    s.add(
        name,
        [first, *(s.like((*first.shape[:axis], n, *first.shape[axis + 1 :])) for n in sides)],
        concat_param=options,
    )


@case("Slice")
def _slice(s, name):
    bottom = s.take(2)
    axis, options = _axis_option(s, bottom, "slice_dim")
    points = sorted(s.random.sample(range(1, bottom.shape[axis]), s.between(0, min(2, bottom.shape[axis] - 1))))
    s.add(name, [bottom], len(points) + 1, slice_param={**options, "slice_point": s.maybe(points)})


@case("Tile")
def _tile(s, name):
    bottom = s.take(2)
    s.add(name, [bottom], tile_param={"axis": s.maybe(s.axis_of(bottom)), "tiles": s.between(1, 3)})


@case("Flatten")
def _flatten(s, name):
    bottom = s.take(2)
    axis = s.maybe(s.axis_of(bottom))
    end = s.maybe(s.axis_of(bottom, (1 if axis is None else axis) % len(bottom.shape)))
    s.add(name, [bottom], flatten_param={"axis": axis, "end_axis": end})


@case("Reshape")
def _reshape(s, name):
    bottom = s.take(0)
    start = s.between(0, len(bottom.shape))
    stop = s.between(start, len(bottom.shape))
    copied = s.between(0, stop - start)
    dims = [*s.random.sample(bottom.shape[start + copied : stop], stop - start - copied), *[1] * s.pick(0, 1)]
    if dims and s.chance(0.5):
        dims[s.between(0, len(dims) - 1)] = -1
    count = s.pick(stop - start, *[None] * (stop == len(bottom.shape)))
    options = {
        "shape": {"dim": [0] * copied + dims},
        "axis": start - s.pick(0, len(bottom.shape) + 1),
        "num_axes": count,
    }
    s.add(name, [bottom], reshape_param=options)


@case("Crop")
def _crop(s, name):
    bottom = s.take(3)
    axis = s.maybe(s.axis_of(bottom))
    sides = [s.between(1, side) for side in bottom.shape]
    room = [side - cut for side, cut in zip(bottom.shape, sides, strict=True)][2 if axis is None else axis :]
    offset = s.maybe([s.between(0, min(room))], [s.between(0, spare) for spare in room])
    s.add(name, [bottom, s.like(sides)], crop_param={"axis": axis, "offset": offset})


@case("Split")
def _split(s, name):
    s.add(name, [s.take(0)], s.between(1, 3))


@case("Silence")
def _silence(s, name):
    s.add("TanH", [bottom := s.take()])
    s.add(name, [bottom, s.take()], 0)


@case("ArgMax")
def _argmax(s, name):
    bottom = s.take()
    options = {"axis": s.maybe(s.axis_of(bottom)), "top_k": s.maybe(2), "out_max_val": s.maybe(True)}
    s.add(name, [bottom], is_last=True, argmax_param=options)


@case("BatchReindex")
def _batch_reindex(s, name):
    bottom = s.take()
    s.add(name, [bottom, s.integers(bottom.shape[0], (s.between(1, 5),))])


@case("Filter")
def _filter(s, name):
    first = s.take()
    bottoms = [first, s.like((first.shape[0], 2))][: s.between(1, 2)]
    flags = s.numbers.choice([0, 1, -0.5], (first.shape[0], *[1] * s.between(0, 3)))
    flags[s.between(0, len(flags) - 1)] = 2
    for top in s.add(name, [*bottoms, s.given(flags)], len(bottoms), is_last=True):
        s.add("TanH", [top], is_last=True, loss_weight=[1])  # it takes any number of rows


@case("DummyData")
def _dummy_data(s, name):
    tops = s.between(1, 2)
    if s.chance(0.5):
        options = {"shape": [{"dim": [*s.shape(0)]} for _ in range(s.pick(1, tops))]}
    else:
        options = {f: [s.between(1, 3) for _ in range(s.pick(1, tops))] for f in ("num", "channels", "height", "width")}
    options["data_filler"] = [{"value": s.pick(0.5, -2)} for _ in range(s.pick(0, 1, tops))]
    for top in s.add(name, [], tops, is_last=True, dummy_data_param=options):
        s.add("Eltwise", [top, s.like(top.shape)], is_last=True, eltwise_param={"operation": "PROD"}, loss_weight=[1])


@case("LSTM", "RNN")
def _recurrent(s, name):
    sequence, width, exposed = s.take(3, 4), s.between(1, 3), s.chance(0.4) * (2 if name == "LSTM" else 1)
    steps, streams = sequence.shape[:2]
    bottoms = [sequence, s.given(s.numbers.rand(steps, streams) < 0.75)]
    bottoms += [s.like((streams, *s.shape(1, 2))) for _ in range(s.pick(0, 1))]
    bottoms += [s.like((1, streams, width)) for _ in range(exposed)]
    s.add(name, bottoms, 1 + exposed, recurrent_param={"num_output": width, "expose_hidden": bool(exposed)})


@case("LSTMUnit")
def _lstm_unit(s, name):
    streams, width = s.between(1, 3), s.between(1, 3)
    s.add(name, [s.like((1, streams, width)), s.like((1, streams, 4 * width)), s.integers(2, (1, streams))], 2)


def _add_loss(s, name, bottoms, **options):
    tops = s.pick(0, 1, 1)
    s.add(name, bottoms, tops, is_last=True, loss_weight=s.maybe([0.3], [-2]) if tops else None, **options)


def _loss_param(s, has_old_form=True):
    return {
        "ignore_label": s.maybe(0, 1, -1),
        "normalization": s.maybe("FULL", "VALID", "BATCH_SIZE", "NONE"),
        "normalize": s.maybe(True, False) if has_old_form else None,
    }


def _scores_and_labels(s, ignored, **kind):
    scores = s.take(2, **kind)
    axis = s.maybe(s.axis_of(scores, 1))
    place = (1 if axis is None else axis) % len(scores.shape)
    shape = (*scores.shape[:place], *[1] * s.pick(0, 1), *scores.shape[place + 1 :])
    labels = s.numbers.randint(-1 if ignored == -1 else 0, scores.shape[place], shape)
    return [scores, s.given(labels)], axis, scores.shape[place]


@case("SoftmaxWithLoss")
def _softmax_loss(s, name):
    loss_param = _loss_param(s)
    bottoms, axis, _ = _scores_and_labels(s, loss_param["ignore_label"])
    _add_loss(s, name, bottoms, softmax_param={"axis": axis}, loss_param=loss_param)


@case("InfogainLoss")
def _infogain_loss(s, name):
    loss_param = _loss_param(s, has_old_form=False)
    bottoms, axis, classes = _scores_and_labels(s, loss_param["ignore_label"])
    matrix = s.given(s.numbers.rand(*[1] * s.pick(0, 2), classes, classes))
    _add_loss(s, name, [*bottoms, matrix], infogain_loss_param={"axis": axis}, loss_param=loss_param)


@case("Accuracy")
def _accuracy(s, name):
    # Version 1.0.0 differs from master on ties, and when every label is ignored.
    bottoms, axis, classes = _scores_and_labels(s, ignored := s.maybe(1, -1), ties=False)
    s.inputs[bottoms[1].name].flat[0] = 0
    options = {"axis": axis, "top_k": s.between(1, classes), "ignore_label": ignored}
    s.add(name, bottoms, s.between(1, 2), is_last=True, accuracy_param=options)


@case("HingeLoss", "MultinomialLogisticLoss")
def _per_sample_loss(s, name):
    scores = s.take(1, 4) if name == "HingeLoss" else s.take(1, 4, positive=True)
    labels = s.integers(math.prod(scores.shape[1:]), (scores.shape[0], *[1] * s.pick(0, 3)))
    _add_loss(s, name, [scores, labels], hinge_loss_param={"norm": s.maybe("L1", "L2")})


@case("EuclideanLoss")
def _euclidean_loss(s, name):
    first = s.take(1, 4)
    _add_loss(s, name, [first, s.like(s.pick(first.shape, (first.shape[0], math.prod(first.shape[1:]))))])


@case("SigmoidCrossEntropyLoss")
def _sigmoid_loss(s, name):
    logits, loss_param = s.take(), _loss_param(s)
    targets = s.numbers.choice([0, 1, 0.7, *[-1] * (loss_param["ignore_label"] == -1)], logits.shape)
    _add_loss(s, name, [logits, s.given(targets)], loss_param=loss_param)


@case("ContrastiveLoss")
def _contrastive_loss(s, name):
    first = s.take(1, 2)
    options = {"margin": s.maybe(0.5, 4), "legacy_version": s.maybe(True)}
    _add_loss(s, name, [first, s.like(first.shape), s.integers(2, first.shape[:1])], contrastive_loss_param=options)
