"""Holds the default against PyTorch and plain JAX on convolution layers that are drawn at random, with both gradients.

Use a new seed after any change to the plans' estimates.
"""

import math

import numpy as np
import sampling
from bench_conv import Layer, make_row

LEAST_RATIO = 0.9
# Windows and strides, by the number of spatial axes.
WINDOWS = {
    1: [(3, 1), (7, 1), (11, 1), (3, 2), (4, 2), (8, 4), (10, 5), (16, 8)],
    2: [(1, 1), (3, 1), (5, 1), (2, 2), (3, 2), (4, 2), (5, 2), (7, 2), (4, 4), (8, 4)],
    3: [(3, 1), (2, 2), (3, 2), (4, 2)],
}
LENGTHS = {1: (64, 16384), 2: (8, 256), 3: (6, 64)}  # Of dy's axes.
# Outside these a layer is drawn again, so that it does real work and the whole sample takes minutes.
LEAST_ELEMENTS, MOST_ELEMENTS, MOST_MULTIPLICATIONS = 2**19, 2**26, 2**35


def draw(rng: np.random.Generator) -> Layer:
    """Sizes are uniform in their logarithms. Half of the layers have channels in multiples of 8 or 32."""

    def size(least: int, most: int, is_round: bool) -> int:
        drawn = sampling.log_uniform(rng, least, most)
        each = (32 if drawn > 64 else 8 if drawn > 4 else 1) if is_round else 1
        return round(drawn / each) * each

    rank, is_round, kind = int(rng.choice([1, 2, 2, 2, 3])), rng.random() < 0.5, rng.random()
    window, stride = WINDOWS[rank][rng.integers(len(WINDOWS[rank]))]
    dilation = int(rng.choice([1, 1, 1, 2, 5])) if stride == 1 and window > 1 else 1
    features, channels = size(8, 512, is_round), size(1, 512, is_round)
    groups = features if kind < 0.06 else math.gcd(features, channels, 4) if kind < 0.12 else 1
    layer = Layer(
        batch=size(1, 128, False),
        features=features,
        channels=features if groups == features else channels,
        size=(size(*LENGTHS[rank], rng.random() < 0.7) * stride,) * rank,
        window=window,
        stride=stride,
        padding=(dilation * (window - 1) + 2 - stride) // 2,
        dilation=dilation,
        groups=groups,
        dtype=str(rng.choice(["bfloat16", "float32"])),
        channels_first=rng.random() < 0.5,
    )
    dy, kernel, dx = layer.shapes()
    fits = LEAST_ELEMENTS <= dy.size + dx.size <= MOST_ELEMENTS
    return layer if fits and dy.size // features * kernel.size <= MOST_MULTIPLICATIONS else draw(rng)


def sample(seed: int, count: int) -> list[Layer]:
    rng = np.random.default_rng(seed)
    return [draw(rng) for _ in range(count)]


if __name__ == "__main__":
    options = sampling.parse(__doc__, points=40)
    sampling.judge(
        [make_row(layer, LEAST_RATIO, gradients=True, native=()) for layer in sample(options.seed, options.points)]
    )
