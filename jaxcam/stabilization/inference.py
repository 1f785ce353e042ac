"""Stabilizes frames that are in memory."""

import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import FULL_PLANE
from jaxcam.runtime.buckets import pad_to_shape
from jaxcam.runtime.executor import Executor, get_executor
from jaxcam.stabilization.framing import FramedWarp
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.letterbox import ActiveArea, find_active_area
from jaxcam.stabilization.mesh_rendering import create_renderer
from jaxcam.stabilization.options import Gyro, StabilizationOptions, Weights
from jaxcam.stabilization.rendering import PaddedPlanes
from jaxcam.stabilization.stabilizer import Stabilizer
from jaxcam.stabilization.warp_recorder import WarpRecorder
from jaxcam.stabilization.warps import Warps

_MAX_FPS = 1000

Frames = Shaped[np.ndarray | jax.Array, "*clips t h w c"]


def stabilize[Video: (np.ndarray, jax.Array)](
    frames: Video,
    fps: float = 30.0,
    gyro: Gyro = None,
    crop: float | None = None,
    *,
    lens: str | os.PathLike[str] | None = None,
    strength: float = 1.0,
    tripod: bool = False,
    flow: bool = True,
    weights: Weights = None,
    dtype: str = "float32",
    horizon_lock: bool = False,
    undistort: bool = False,
    size: tuple[int, int] | None = None,
) -> Video:
    """Returns stabilized frames, with the dtype, array type and by default shape of `frames`.

    The path is solved on the host, so this cannot be jitted.

    Args:
        frames: `[..., T, H, W, C]`, uint8, uint16 or float in [0, 1]. A JAX array stays on the
            device.
        fps: The frame rate.
        gyro: A log's path, or rows of a time in seconds and three rates, on any clock and about
            any axes. Three more columns are accelerations along the same axes.
        crop: The fraction of the width and height that is kept and enlarged to the full size. By
            default it adapts to the shake of each shot.
        lens: The path of a Gyroflow lens profile. By default the lens is estimated.
        strength: Multiplies the path's time constants, from 0 (off) to 4.
        tripod: Whether to hold the view fixed, as far as the crop allows.
        flow: If false, only the gyro is used once it is synchronized.
        weights: A model, its name or its path. False runs no network.
        dtype: The network's compute type, "float32" or "bfloat16".
        horizon_lock: Whether to level the horizon, by the accelerometer of `gyro`.
        undistort: Whether to straighten lines, by `lens` or by the lens that `gyro` gives.
        size: The result's (width, height). Another aspect ratio shows the centre of the view.
    """
    options = StabilizationOptions(
        crop, gyro, lens, strength, tripod, flow, weights, dtype, horizon_lock, undistort, size
    )
    clips = _check_frames(frames, fps)
    executor, is_on_device = get_executor(clips), isinstance(clips, jax.Array)
    frame_shape = (size[1], size[0]) if size is not None else clips.shape[-3:-1]
    shape = (*clips.shape[:-3], *frame_shape, clips.shape[-1])
    result: Any
    if is_on_device:
        # Letterbox bars are kept, unless the size changes.
        initial = jnp.copy(clips) if size is None else jnp.zeros_like(clips, shape=shape)
        result = executor.upload_arrays(initial)
    else:
        result = np.empty(shape, clips.dtype)
    for clip_index in np.ndindex(clips.shape[:-4]):
        clip = _ArrayClip(executor, clips, clip_index, fps, options)
        layout, area = clip.layout, clip.area
        output = layout.resize_frame(size)
        if size is not None:
            area = ActiveArea(0, 0, output.height, output.width)
        elif not is_on_device and clip.has_bars:
            result[clip_index] = clips[clip_index]
        levels = None if layout.dtype.kind == "u" else (layout.black, layout.white)
        for index, planes in clip.render_frames():
            if is_on_device:
                result = _store_on_device(
                    result, index, executor.upload_arrays(planes), levels, area
                )
            else:
                cropped = [x.clip(*levels) if levels else x for x in output.crop_planes(planes)]
                active = result[index][area.get_slices(FULL_PLANE)]
                np.stack(cropped, axis=-1, out=active, casting="unsafe")
    return jax.device_put(result, clips.sharding) if is_on_device and clips.committed else result


def estimate_warps(frames: np.ndarray | jax.Array, fps: float = 30.0, **options: Any) -> Warps:  # noqa: ANN401
    """Returns the maps that `stabilize` would apply, and the camera's path, without rendering.

    Args:
        frames: One clip, `[T, H, W, C]`.
        fps: The frame rate.
        **options: The other arguments of `stabilize`, by name.
    """
    clips = _check_frames(frames, fps)
    if clips.ndim != 4:
        raise JaxcamError(f"expected the frames [T, H, W, C] of one clip, got {clips.shape}")
    clip = _ArrayClip(get_executor(clips), clips, (), fps, StabilizationOptions(**options))
    return clip.record_warps()


def _check_frames(frames: np.ndarray | jax.Array, fps: float) -> Any:  # noqa: ANN401
    """Returns `frames` as an array."""
    if not (math.isfinite(fps) and 0 < fps <= _MAX_FPS):
        raise JaxcamError(f"fps must be above 0 and at most {_MAX_FPS}, got {fps}")
    if isinstance(frames, jax.core.Tracer):
        raise JaxcamError("stabilize solves the path on the host, so frames cannot be traced")
    clips = frames if isinstance(frames, jax.Array) else np.asarray(frames)
    if clips.ndim < 4 or not 1 <= clips.shape[-1] <= 4 or 0 in clips.shape:
        raise JaxcamError(f"expected frames [T, H, W, C] with 1 to 4 channels, got {clips.shape}")
    return clips


class _ArrayClip:
    """The clip `clips[clip_index]`. `layout` is that of `area`, which excludes letterbox bars."""

    def __init__(
        self,
        executor: Executor,
        clips: Frames,
        clip_index: tuple[int, ...],
        fps: float,
        options: StabilizationOptions,
    ) -> None:
        self._executor, self._clips, self._fps, self._options = executor, clips, fps, options
        self._indices = [(*clip_index, index) for index in range(clips.shape[-4])]
        self.layout = self._frame_layout = layout = _get_layout(executor, clips, clip_index)
        self.area = ActiveArea(0, 0, layout.height, layout.width)
        # A lens profile describes the whole frame.
        lumas = (luma for _, luma in self._read_lumas(clips.shape[-3:-1]))
        area = None if options.lens else find_active_area(lumas, layout.white)
        self.has_bars = area is not None
        if area:
            self.area, self.layout = area, replace(layout, width=area.width, height=area.height)
        self._stabilizer = Stabilizer(executor, self.layout, fps, len(self._indices), options)

    def render_frames(self) -> Iterator[tuple[tuple[int, ...], PaddedPlanes]]:
        """Yields the index in `clips` and the warped planes of each frame."""
        grid_shape, channels = self._stabilizer.grid.shape, tuple(range(self._clips.shape[-1]))
        renderer = create_renderer(self._executor, self.layout, grid_shape, self._options)
        entries = (
            (index, self._extract_planes(index, channels, self.layout.bucket_shape), warp)
            for index, warp in zip(self._indices, self._generate_warps(), strict=True)
        )
        return renderer.render_frames(entries, to_host=not isinstance(self._clips, jax.Array))

    def record_warps(self) -> Warps:
        with TemporaryFile() as spool:
            size = self._options.size
            recorder = WarpRecorder(self._executor, spool, self._frame_layout, self.area, size)
            deque(self._generate_warps(recorder), maxlen=0)
            warps = recorder.build_warps()
            return replace(warps, source_xy=np.array(warps.source_xy))

    def _generate_warps(self, recorder: WarpRecorder | None = None) -> Iterator[FramedWarp]:
        stabilizer, read_lumas = (
            self._stabilizer,
            partial(self._read_lumas, self.layout.bucket_shape),
        )
        stabilizer.calibrate_clip(read_lumas)
        return stabilizer.generate_warps(stabilizer.create_thumbnails(read_lumas()), recorder)

    def _read_lumas(self, shape: tuple[int, ...]) -> Iterator[tuple[float, Any]]:
        # Green approximates luma well enough, and needs no arithmetic.
        channels = (1 if self._clips.shape[-1] >= 3 else 0,)
        for index in self._indices:
            yield index[-1] / self._fps, self._extract_planes(index, channels, shape)[0]

    def _extract_planes(
        self, index: tuple[int, ...], channels: tuple[int, ...], shape: tuple[int, ...]
    ) -> PaddedPlanes:
        """Returns the `channels` of a frame's `area`, padded to `shape`."""
        clips, dtype = self._clips, self.layout.dtype
        if isinstance(clips, jax.Array):
            return _extract_on_device(clips, index, channels, dtype, shape, self.area)
        active = clips[index][self.area.get_slices(FULL_PLANE)]
        return [pad_to_shape(active[..., c].astype(dtype), *shape)[None] for c in channels]


def _get_layout(executor: Executor, clips: Frames, clip_index: tuple[int, ...]) -> FrameLayout:
    """Float frames are processed as float32, and keep any range that exceeds [0, 1]."""
    height, width, channel_count = clips.shape[-3:]
    create_layout = partial(FrameLayout, width, height, (FULL_PLANE,) * channel_count)
    if clips.dtype in (np.uint8, np.uint16):
        return create_layout(clips.dtype, np.iinfo(clips.dtype).max)
    if not jax.dtypes.issubdtype(clips.dtype, np.floating):
        raise JaxcamError(f"expected uint8, uint16 or float frames, got {clips.dtype}")
    clip = clips[clip_index]
    low, high = map(float, executor.read_arrays((clip.min(), clip.max())))
    if not math.isfinite(high - low):
        raise JaxcamError("frames contain NaN or infinite values")
    return create_layout(np.dtype(np.float32), max(high, 1.0), min(low, 0.0))


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _extract_on_device(
    clips: jax.Array,
    index: tuple[int, ...],
    channels: tuple[int, ...],
    dtype: np.dtype,
    bucket_shape: tuple[int, ...],
    area: ActiveArea,
) -> list[jax.Array]:
    frame = clips[index][area.get_slices(FULL_PLANE)].astype(dtype)
    padding = [(0, padded - size) for padded, size in zip(bucket_shape, frame.shape, strict=False)]
    return [jnp.pad(frame[..., channel], padding, "edge")[None] for channel in channels]


@partial(jax.jit, donate_argnums=0, static_argnums=4)
def _store_on_device(
    clips: jax.Array,
    index: tuple[int, ...],
    planes: PaddedPlanes,
    levels: tuple[float, float] | None,
    area: ActiveArea,
) -> jax.Array:
    frame = jnp.stack([plane[0, : area.height, : area.width] for plane in planes], axis=-1)
    frame = (frame.clip(*levels) if levels else frame).astype(clips.dtype)
    return clips.at[*index, *area.get_slices(FULL_PLANE)].set(frame)
