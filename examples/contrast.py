"""Local contrast normalization of a photograph, saved as a before-and-after picture.

Subtracting each pixel's local mean and dividing by the local standard deviation evens out the lighting, so that detail
in the shadows and in the haze shows as clearly as the rest. Both are taken under a Gaussian window, which leaves no
square halos. The photograph ships with scikit-learn.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

import jax_cudnn as jc


def gaussian(size: int) -> np.ndarray:
    """Weights that sum to 1, and span two standard deviations each way."""
    weights = np.exp(-0.5 * np.linspace(-2, 2, size) ** 2)
    return weights / weights.sum()


def local_mean(images: jax.Array, window: np.ndarray) -> jax.Array:
    """The weighted mean of `[N, H, W, C]` images over the part of each window that lies inside them."""

    def blur_line(line: jax.Array) -> jax.Array:
        return jnp.correlate(jnp.pad(line, ((len(window) - 1) // 2, len(window) // 2)), window)

    def blur(a: jax.Array) -> jax.Array:
        return jnp.apply_along_axis(blur_line, 2, jnp.apply_along_axis(blur_line, 1, a))

    return blur(images) / blur(jnp.ones_like(images))


def normalize_contrast(images: jax.Array, size: int) -> jax.Array:
    """`k` is the variance below which a region counts as flat, so that its noise is not blown up."""
    window = gaussian(size)
    detail = images - local_mean(images, window)
    return jc.divisive_normalization(detail, window=window, renormalize=True, alpha=1.0, beta=0.5, k=0.04**2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("contrast.png"), help="the picture to write")
    parser.add_argument("--photo", choices=("china.jpg", "flower.jpg"), default="china.jpg")
    parser.add_argument("--size", type=int, default=15, help="the Gaussian window's side, in pixels")
    args = parser.parse_args()
    if args.size < 2:
        parser.error(f"--size is {args.size}; expected at least 2")

    before = jnp.asarray(load_sample_image(args.photo)[None] / 255, jnp.float32)
    print(jc.explain(lambda images: normalize_contrast(images, args.size), before))
    after = 0.5 + normalize_contrast(before, args.size) / 5  # Shows 2.5 standard deviations each way.

    picture = np.concatenate([before[0], after[0]], axis=1)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.round(255 * picture.clip(0, 1)).astype(np.uint8)).save(args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
