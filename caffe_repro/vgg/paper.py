"""Figures from Simonyan and Zisserman, "Very Deep Convolutional Networks for Large-Scale Image Recognition"."""

CLASSES = 1000
CROP = 224
SCALE = 256
JITTER = (256, 512)
JITTER_TEST_SCALES = (256, 384, 512)
BATCH = 256
ITERATIONS = 370_000
VALIDATION_IMAGES = 50_000

MEAN_PIXEL = (103.939, 116.779, 123.68)  # BGR, from the released models

# ImageNet's colour components, as measured for fb.resnet.torch, turned from RGB 0-1 into BGR 0-255.
COLOR_EIGENVALUES = (55.4625, 4.794, 1.1475)
COLOR_EIGENVECTORS = ((-0.5836, -0.5808, -0.5675), (-0.6948, -0.0045, 0.7192), (0.4203, -0.8140, 0.4009))

TABLE_2_MILLIONS = {"A": 133, "A-LRN": 133, "B": 133, "C": 134, "D": 138, "E": 144}

# Section 2.3: weights of a stack with C channels, in units of C squared, by (layers, kernel size).
STACK_WEIGHTS = {(3, 3): 27, (1, 7): 49}
ONE_7X7_PERCENT_MORE = 81


def scaled(side: int, crop: int) -> int:
    """One of the paper's scales, in proportion to another crop."""
    return round(side * crop / CROP)
