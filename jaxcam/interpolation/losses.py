"""The texture consistency loss (Zhou et al., CVPR 2023)."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxcam.ops.batching import map_over_batch
from jaxcam.ops.census import census_match
from jaxcam.ops.pixels import get_white_level
from jaxcam.ops.stencils import apply_box_filter, pad_planes
from jaxcam.ops.taps import sum_terms

Frame = Shaped[Array | np.ndarray, "*batch h w c"]
Frames = Shaped[Array | np.ndarray, "*batch n h w c"]


@partial(jax.jit, static_argnames=("matching", "patch", "radius", "axis"))
def texture_consistency_loss(
    prediction: Frame,
    inputs: Sequence[Frame] | Frames,
    *,
    matching: Literal["census", "rgb"] = "census",
    patch: int = 3,
    radius: int = 3,
    alpha: float = 0.1,
    axis: int | None = None,
) -> Float[Array, ""]:
    """Returns `alpha` times the mean L1 distance from each predicted patch to its best match.

    Add it to a reconstruction loss: it rewards texture that occurs in the inputs, even if it is
    slightly displaced from the ground truth. This is the loss of the authors' slides; their
    released code matches at a quarter of the resolution and uses a squared distance.

    Args:
        prediction: `[..., H, W, C]` as uint8, uint16 or float in [0, 1]. Distances are on the
            [0, 1] scale. Only this argument has a gradient.
        inputs: The frames to search: a sequence of such arrays, or one array with a further axis.
        matching: "census" minimizes the Hamming distance of census codes, and "rgb" the squared
            difference. Ties are resolved as in `ops.census_match`.
        patch: The odd side length of a patch. Frames are padded by repeating their edge.
        radius: The maximum displacement of a match along each axis, in pixels.
        alpha: The weight of the loss.
        axis: The axis of an array of `inputs` that indexes the frames: 0 for `np.stack([a, b])`.
            The default is `[..., N, H, W, C]`, and is an error if 0 would fit the shapes too.

    >>> frame = jnp.linspace(0, 0.5, 48).reshape(4, 4, 3)
    >>> texture_consistency_loss(frame, [1 - frame, frame]).item()
    0.0
    """
    prediction = _normalize_pixels(prediction)
    if isinstance(inputs, Sequence):
        shapes = [frame.shape for frame in inputs]
        if len(set(shapes)) != 1 or len(shapes[0]) < 3:
            raise ValueError(f"expected input frames of one shape [..., H, W, C], got {shapes}")
        sources = jnp.stack([_normalize_pixels(frame) for frame in inputs], axis=-4)
    else:
        sources = _move_frame_axis(_normalize_pixels(inputs), axis, prediction.shape)
    # With one axis fewer, a batch of single inputs would be taken as shared inputs.
    if not 3 <= prediction.ndim < sources.ndim or prediction.shape[-3:] != sources.shape[-3:]:
        raise ValueError(
            "expected a prediction [..., H, W, C] and inputs [..., N, H, W, C], "
            f"got {prediction.shape} and {sources.shape}"
        )
    if matching not in ("census", "rgb"):
        raise ValueError(f"matching must be 'census' or 'rgb', got {matching!r}")
    if patch < 1 or patch % 2 == 0 or radius < 0:
        raise ValueError(
            f"expected an odd patch and radius >= 0, got patch={patch}, radius={radius}"
        )
    measure = partial(_compute_match_distance, matching=matching, patch=patch, radius=radius)
    return alpha * map_over_batch(measure, (prediction, lax.stop_gradient(sources)), (3, 4)).mean()


def _move_frame_axis(inputs: Array, axis: int | None, prediction_shape: tuple[int, ...]) -> Array:
    if axis is not None:
        if not (inputs.ndim > 3 and (0 <= axis < inputs.ndim - 3 or -inputs.ndim <= axis < -3)):
            raise ValueError(f"axis={axis} must precede [H, W, C] in inputs {inputs.shape}")
        return jnp.moveaxis(inputs, axis, -4)
    has_one_layout = inputs.ndim == 4 or all(size == 1 for size in inputs.shape[:-3])
    if inputs.shape[1:] == prediction_shape and not has_one_layout:
        raise ValueError(
            f"the frame axis of inputs {inputs.shape} is ambiguous for a prediction "
            f"{prediction_shape}; pass a list of frames, or axis=0 for [N, ..., H, W, C], "
            "or axis=-4 for [..., N, H, W, C]"
        )
    return inputs


def _normalize_pixels(image: Frame) -> Array:
    return jnp.asarray(image, jnp.float32) / get_white_level(image.dtype)


def _compute_match_distance(
    prediction: Array, sources: Array, matching: str, patch: int, radius: int
) -> Array:
    search = census_match if matching == "census" else _match_rgb
    source, offset_xy, *_ = search(
        lax.stop_gradient(prediction), sources, patch=patch, radius=radius
    )
    height, width, channels = prediction.shape
    patch_offsets = np.indices((patch, patch)).reshape(2, -1, 1, 1) - patch // 2
    ys, xs = np.indices((height, width))
    rows = jnp.clip((ys + offset_xy[..., 1])[None] + patch_offsets[0], 0, height - 1)
    columns = jnp.clip((xs + offset_xy[..., 0])[None] + patch_offsets[1], 0, width - 1)
    flat_indices = (source[None] * height + rows) * width + columns
    targets = sources.reshape(-1, channels).at[flat_indices].get(mode="promise_in_bounds")

    # Slices rather than a second gather, whose gradient would be a scatter.
    padded = jnp.pad(prediction, [(patch // 2, patch // 2)] * 2 + [(0, 0)], "edge")
    patches = [padded[y : y + height, x : x + width] for y, x in np.ndindex(patch, patch)]
    errors = jnp.stack(patches) - targets
    # The gradient of `abs` is 1 at zero, which would move the prediction off an exact match.
    return (errors * jnp.sign(errors)).mean()


def _match_rgb(
    query: Array, sources: Array, *, patch: int, radius: int
) -> tuple[Int[Array, "h w"], Int[Array, "h w 2"]]:
    """Returns each pixel's source and offset that minimize the patch's squared difference."""
    (height, width), side = query.shape[:2], 2 * radius + 1

    def decode_candidate(index: Array) -> tuple[Array, Array, Array]:
        """Returns a candidate's source, x and y. A lookup table would need a gather."""
        return index // side**2, index % side - radius, index // side % side - radius

    padded_query = pad_planes(jnp.moveaxis(query, -1, -3), patch // 2, "edge")
    padded_sources = pad_planes(jnp.moveaxis(sources, -1, -3), patch // 2 + radius, "edge")
    ys, xs = jnp.indices((height, width), sparse=True)

    def update_best(best: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        min_cost, best_index = best
        source, dx, dy = decode_candidate(index)
        shifted = lax.dynamic_slice(
            padded_sources, (source, 0, dy + radius, dx + radius), (1, *padded_query.shape)
        )
        cost = apply_box_filter(
            sum_terms(jnp.unstack((shifted[0] - padded_query) ** 2)), patch // 2
        )
        inside = (ys + dy >= 0) & (ys + dy < height) & (xs + dx >= 0) & (xs + dx < width)
        is_better = inside & (cost < min_cost)
        return (jnp.where(is_better, cost, min_cost), jnp.where(is_better, index, best_index)), None

    start = jnp.full_like(query[..., 0], jnp.inf), jnp.zeros_like(query[..., 0], jnp.int32)
    # Candidates come in tie-breaking order, so a strict comparison resolves ties.
    lengths = ((np.indices((side, side)) - radius) ** 2).sum(axis=0).ravel()
    order = np.argsort(np.tile(lengths, len(sources)), kind="stable").astype(np.int32)
    (_, best_index), _ = lax.scan(update_best, start, jnp.asarray(order))
    source, *offset_xy = decode_candidate(best_index)
    return source, jnp.stack(offset_xy, axis=-1)
