"""Which record a sample is, and its random draws, as pure functions of the sample's running number.

Nothing here has state. So a resumed run, a split batch and any number of processes all see the same samples.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_UNIFORMS_PER_SAMPLE = 8
_UNIFORMS_PER_COUNT = 4  # what Philox yields for each step of its counter


def record_indices(numbers: range, size: int, shuffle_seed: int | None = None) -> Integers:
    """Wraps around in mid-batch, as Caffe does. With a seed, each epoch has its own order."""
    epochs, indices = np.divmod(np.arange(numbers.start, numbers.stop, numbers.step), size)
    if shuffle_seed is not None:
        for epoch in np.unique(epochs):
            within = epochs == epoch
            indices[within] = _permutation(shuffle_seed, int(epoch), size)[indices[within]]
    return indices


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, size: int) -> Integers:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass(frozen=True)
class Draws:
    """One entry per sample. The first three are uniform in [0, 1)."""

    side: NDArray[np.float64]
    top: NDArray[np.float64]
    left: NDArray[np.float64]
    flip: NDArray[np.bool_]
    color: NDArray[np.float64]  # three standard normals each


def draw(numbers: range, seed: int) -> Draws:
    counter = numbers.start * (_UNIFORMS_PER_SAMPLE // _UNIFORMS_PER_COUNT)
    generator = np.random.Generator(np.random.Philox(key=seed, counter=counter))
    span = max(0, numbers.stop - numbers.start)
    side, top, left, flip, *rest = generator.random((span, _UNIFORMS_PER_SAMPLE))[:: numbers.step].T
    # Box-Muller, because numpy's own normals use a varying number of uniforms.
    radii, angles = np.sqrt(-2 * np.log1p(-np.array(rest[:2]))), 2 * np.pi * np.array(rest[2:])
    normals = np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])
    return Draws(side, top, left, flip < 0.5, normals[:3].T)


def derived_seed(*parts: int) -> int:
    """An independent 63-bit seed for each tuple of non-negative integers."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0]) >> 1
