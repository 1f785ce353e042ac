"""The device steps of alignment: pure functions of arrays with a leading batch axis.

`align_frames` is the composition of the five steps before it. The estimator dispatches them one
by one, so that a reference is prepared once, a retry runs only the refinement, and a new size
bucket does not compile the network again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxcam.geometry.homographies import project_points
from jaxcam.homography.cells import Template, build_templates
from jaxcam.homography.config import ModelConfig, ShapeHW
from jaxcam.homography.network import HomoGAN, ImageFeatures, Prediction
from jaxcam.homography.pyramid import Levels, build_pyramid
from jaxcam.homography.refinement import Initialization, Refinement, refine_homography
from jaxcam.ops.grids import average_pool
from jaxcam.ops.resizing import AxisFilter, build_axis_filter, convert_to_luma, resize_plane
from jaxcam.ops.sampling import sample_image

Params = Any
Frames = Shaped[Array, "n h w c"]

UNWARPED_SOURCE = np.diag([0, 0, 1]).astype(np.float32)[None]
"""The `source_from_pixels` of an image that was not warped: every pixel maps inside the source."""

# The host computes the crop in float64, so float32 rounding must not fill a pixel inside it.
_COVERAGE_TOLERANCE_PX = 0.01


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Resize:
    """Average pooling, then a filter on each axis. None leaves an axis unchanged."""

    filter_y: AxisFilter | None = None
    filter_x: AxisFilter | None = None
    pool_factor: int = field(default=1, metadata={"static": True})


class ConvertedFrames(NamedTuple):
    thumbnail: Float[Array, "n height width"]
    """At the network's input size."""
    pyramid: Levels[Array]


class Estimate(NamedTuple):
    matrix: Float[Array, "*batch 3 3"]
    mask: Float[Array, "*batch rows columns"]
    """On a coarse grid that spans the reference."""
    confidence: Float[Array, "*batch"]
    attention: Float[Array, "*batch 8 rows columns"]


class PlaneWarp(NamedTuple):
    source_from_output: Float[Array | np.ndarray, "n 3 3"]
    """Scaled so that points in front of the horizon have a positive homogeneous weight."""
    source_hw: Float[Array | np.ndarray, "n 2"]
    """The source's shape before it was padded."""
    fill_value: Shaped[Array | np.ndarray, "n"]
    """For pixels that map outside the source. Like `white_level`, it has the source's dtype."""
    white_level: Shaped[Array | np.ndarray, "n"]


def convert_frames(
    _: None, frames: Frames, resize: Resize, *, network_hw: ShapeHW, rgb_weights: tuple[float, ...]
) -> ConvertedFrames:
    """Converts `frames` to luma at the working size, and returns the inputs of both stages."""

    def convert_frame(frame: Array, resize: Resize) -> ConvertedFrames:
        luma = convert_to_luma(frame, rgb_weights)
        luma = average_pool(luma[None, ..., None], resize.pool_factor)[0, ..., 0]
        luma = resize_plane(luma, resize.filter_y, resize.filter_x)
        thumbnail = resize_plane(luma, *map(build_axis_filter, luma.shape, network_hw))
        return ConvertedFrames(thumbnail, build_pyramid(luma))

    return jax.vmap(convert_frame)(frames, resize)


def encode_frames(
    params: Params, thumbnails: Float[Array, "n h w"], *, config: ModelConfig, dtype: DTypeLike
) -> ImageFeatures:
    """Returns the network's features of each image, in `dtype`."""
    return _apply_network(HomoGAN.encode_images, params, config, dtype, thumbnails)


def prepare_reference(_: None, pyramid: Levels[Array], *, shape_hw: ShapeHW) -> Levels[Template]:
    """Returns the cells of reference images whose working size is `shape_hw`."""
    return jax.vmap(partial(build_templates, shape_hw=shape_hw))(pyramid)


def predict_alignment(
    params: Params, reference: ImageFeatures, frames: ImageFeatures, *, config: ModelConfig
) -> Prediction:
    """Returns the network's homography from each `reference` to each of `frames`."""
    dtype = reference.projection.dtype
    return _apply_network(HomoGAN.predict_homography, params, config, dtype, reference, frames)


def refine_alignment(
    _: None,
    reference: Levels[Template],
    pyramid: Levels[Array],
    initial: Initialization,
    *,
    shape_hw: ShapeHW,
) -> Refinement:
    """Refines `initial`. The resulting matrices are in pixels of the working size, `shape_hw`."""
    return jax.vmap(partial(refine_homography, shape_hw=shape_hw))(reference, pyramid, initial)


def align_frames(
    params: Params,
    references: Shaped[Array, "... h w c"],
    frames: Shaped[Array, "*batch h w c"],
    *,
    config: ModelConfig,
    dtype: DTypeLike,
) -> Estimate:
    """Aligns `frames` to `references` of the same size, with the network computing in `dtype`.

    `references` has either one image for each frame, or one for all, which is prepared once.
    """
    batch_shape, shape_hw = frames.shape[:-3], (frames.shape[-3], frames.shape[-2])
    references, frames = (x.reshape(-1, *x.shape[-3:]) for x in (references, frames))
    settings = {"network_hw": config.shape_hw, "rgb_weights": config.rgb_weights}
    convert = jax.jit(partial(convert_frames, None, resize=Resize(), **settings))
    encode = jax.jit(partial(encode_frames, config=config, dtype=dtype))
    reference, converted = convert(references), convert(frames)
    templates = prepare_reference(None, reference.pyramid, shape_hw=shape_hw)
    features, templates, source = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (frames.shape[0], *x.shape[1:])),
        (encode(params, reference.thumbnail), templates, UNWARPED_SOURCE),
    )
    prediction = predict_alignment(
        params, features, encode(params, converted.thumbnail), config=config
    )
    initial = Initialization(prediction.matrix, prediction.mask, source)
    refined = refine_alignment(None, templates, converted.pyramid, initial, shape_hw=shape_hw)
    fields = refined.matrix, refined.mask, refined.confidence, prediction.attention
    return Estimate(*(x.reshape((*batch_shape, *x.shape[1:])) for x in fields))


def warp_frames(
    _: None, planes: list[Frames], warps: list[PlaneWarp], *, shapes_hw: tuple[ShapeHW, ...]
) -> list[Frames]:
    """Resamples each of a frame's `planes` to its entry of `shapes_hw`, by cubic interpolation."""
    return list(map(_warp_plane, planes, warps, shapes_hw))


def _apply_network[Output](
    method: Callable[..., Output],
    params: Params,
    config: ModelConfig,
    dtype: DTypeLike,
    *inputs: object,
) -> Output:
    # Without `parent=None`, a call from `Model.apply` would register this as its submodule.
    network = HomoGAN(config, dtype, parent=None)
    return network.apply(params, *inputs, method=method)  # pyrefly: ignore


def _warp_plane(source: Frames, warp: PlaneWarp, shape_hw: ShapeHW) -> Frames:
    def warp_image(image: Array, warp: PlaneWarp) -> Array:
        y, x = jnp.indices(shape_hw, jnp.float32)
        x, y = project_points(warp.source_from_output, x, y)
        # Cubic taps overshoot, and 10 bits that are stored in 16 do not saturate by themselves.
        values = jnp.minimum(sample_image(image, x, y, "cubic"), warp.white_level)
        # A constant border would bleed into the last two pixels, so the fill is applied afterwards.
        is_row_covered, is_column_covered = (
            abs(position + (1 - size) / 2) <= size / 2 + _COVERAGE_TOLERANCE_PX
            for position, size in zip((y, x), warp.source_hw, strict=True)
        )
        return jnp.where((is_row_covered & is_column_covered)[..., None], values, warp.fill_value)

    return jax.vmap(warp_image)(source, warp)
