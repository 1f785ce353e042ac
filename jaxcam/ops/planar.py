"""A 2D convolution for CPUs whose gradients stay fast inside loops and branches.

XLA's fast CPU convolution supports one layout. Others are converted to it only at the top level
of a program, and run over twenty times slower elsewhere. Transposition permutes a convolution's
axes, so the JVP here uses the layouts that those permutations turn into the fast one.
"""

from functools import partial

import jax
from jax import lax
from jaxtyping import Array, Float

Padding = tuple[tuple[int, int], ...]

_FAST_LAYOUTS = "NHWC", "HWIO", "NHWC"
_INPUT_GRADIENT_LAYOUTS = "NHWC", "HWOI", "NHWC"
_KERNEL_GRADIENT_LAYOUTS = "CHWN", "IHWO", "HWNC"


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def convolve_images(
    x: Float[Array, "n h w c"],
    kernel: Float[Array, "kh kw c out"],
    strides: tuple[int, ...],
    padding: Padding,
    dilation: tuple[int, ...],
) -> Float[Array, "n h' w' out"]:
    return lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, _FAST_LAYOUTS)


@convolve_images.defjvp
def _differentiate_convolution(
    strides: tuple[int, ...],
    padding: Padding,
    dilation: tuple[int, ...],
    primals: tuple,
    tangents: tuple,
) -> tuple[Array, Array]:
    def convolve_in_layouts(x: Array, kernel: Array, layouts: tuple[str, str, str]) -> Array:
        x, kernel = (
            _transpose_layout(x, _FAST_LAYOUTS[0], layouts[0]),
            _transpose_layout(kernel, _FAST_LAYOUTS[1], layouts[1]),
        )
        result = lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, layouts)
        return _transpose_layout(result, layouts[2], _FAST_LAYOUTS[2])

    (x, kernel), (x_tangent, kernel_tangent) = primals, tangents
    tangent = convolve_in_layouts(x_tangent, kernel, _INPUT_GRADIENT_LAYOUTS)
    tangent += convolve_in_layouts(x, kernel_tangent, _KERNEL_GRADIENT_LAYOUTS)
    return convolve_images(x, kernel, strides, padding, dilation), tangent


def _transpose_layout(array: Array, source_layout: str, target_layout: str) -> Array:
    return array.transpose([source_layout.index(axis) for axis in target_layout])
