"""Small image sets that a net can learn."""

import cv2
import numpy as np

CLASSES = ("ant", "bee", "cat", "dog")


def picture(label, seed, height=16, width=16):
    """Noise over a colour that depends on the class."""
    tint = np.array([(190, 70, 70), (70, 190, 70), (70, 70, 190), (170, 170, 60)][label % 4])
    noise = np.random.default_rng(seed).integers(-60, 60, (height, width, 3))
    return (tint + noise).astype(np.uint8)


def write_tree(root, per_class=6, size=(16, 16), classes=CLASSES, suffix=".png", seed=0):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            image = picture(label, [seed, label, number], *size)
            cv2.imwrite(str(root / name / f"{number:03}{suffix}"), image)
    return root
