"""A small SepConv-like network (Niklaus et al., ICCV 2017), trained with and without TCL.

python examples/sepconv.py WORKDIR [KEY=VALUE ...]
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import jaxcam


class SepConv(nn.Module):
    """Predicts a separable kernel for each pixel of both frames, and sums the filtered frames."""

    channels: int = 16
    taps: int = 9

    @nn.compact
    def __call__(self, a: Array, b: Array) -> Array:
        x = jnp.concatenate([a + b - 1, 8 * (a - b)], axis=-1)
        fine = nn.relu(nn.Conv(self.channels, (3, 3))(x))
        coarse = nn.relu(nn.Conv(2 * self.channels, (4, 4), 2)(fine))
        coarse = nn.relu(nn.Conv(2 * self.channels, (3, 3))(coarse))
        x = jnp.concatenate([fine, coarse.repeat(2, axis=1).repeat(2, axis=2)], axis=-1)
        logits = nn.Conv(4 * self.taps, (1, 1), kernel_init=nn.initializers.zeros)(x)
        # The prior starts each kernel at its centre, so training starts from a cross-fade.
        prior = -2.0 * abs(jnp.arange(self.taps) - self.taps // 2).reshape(1, 1, 1, -1)
        kernels = [nn.softmax(4 * part + prior) for part in jnp.split(logits, 4, axis=-1)]
        return (filter_separably(a, *kernels[:2]) + filter_separably(b, *kernels[2:])) / 2


def filter_separably(frames: Array, y_kernels: Array, x_kernels: Array) -> Array:
    _, height, width, taps = y_kernels.shape
    padded = jnp.pad(frames, [(0, 0), *[(taps // 2, taps // 2)] * 2, (0, 0)], "edge")
    rows = jnp.stack([padded[:, y : y + height] for y in range(taps)], axis=-1)
    patches = jnp.stack([rows[:, :, x : x + width] for x in range(taps)], axis=-1)
    return jnp.einsum("nhwcyx,nhwy,nhwx->nhwc", patches, y_kernels, x_kernels)


SPEC = jaxcam.define_interpolator("sepconv", SepConv, size_multiple=2)


def compare_losses(workdir: Path, overrides: list[str]) -> None:
    for name, alpha in (("l1", 0), ("l1_tcl", 0.1)):
        result = jaxcam.train_model(
            Path(__file__).with_suffix(".toml"),
            workdir / name,
            overrides=[f"system={SPEC.name}", f"task.tcl_alpha={alpha}", *overrides],
        )
        if result.after is None:
            sys.exit(f"stopped at step {result.step}; run the same command to resume")
        print(f"{result.weights}: {result.after['interpolation_psnr']:.2f} dB")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    compare_losses(Path(sys.argv[1]), sys.argv[2:])
