"""Training clips: real or synthetic frames, analyzed and pre-stabilized as in inference."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from jaxcam.data.video_segments import Segment
from jaxcam.geometry.lenses import Lens
from jaxcam.io.video.clip import FULL_PLANE
from jaxcam.io.video.planes import get_bit_depth
from jaxcam.ops.compilation import jit_stage
from jaxcam.runtime.executor import get_executor
from jaxcam.stabilization.analysis import MotionAnalyzer
from jaxcam.stabilization.config import CHUNK_FRAMES
from jaxcam.stabilization.features import compute_flow_features
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.planner import Planner
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.synthetic.sines import SineMixture

CLIP_FRAMES = 3 * CHUNK_FRAMES + 1

_CROP = 0.9
_FPS = 30
_CUTOUT_COUNT = 6
_VIDEO_TEXTURE_PROBABILITY = 0.7

_compute_flow_features = jit_stage(compute_flow_features)


class Example(NamedTuple):
    features: Float[np.ndarray, "*clips t rows columns 6"]
    fine_features: Float[np.ndarray, "*clips t 2*rows 2*columns 6"]
    """From thumbnails of twice the size, for the loss."""


def load_video_example(segment: Segment, cell_count: int) -> Example:
    """Analyzes `segment` on a grid of about `cell_count` cells."""
    video = segment.clip.format
    # A variable frame rate can leave the last segment short or empty.
    frames = segment.decode_frames() or Segment(segment.clip, 0, CLIP_FRAMES).decode_frames()
    lumas = [frame.planes[0] for frame in frames + frames[-1:] * (CLIP_FRAMES - len(frames))]
    white = 2 ** get_bit_depth(video.pixel_format) - 1
    return _analyze_clip(lumas, float(video.rate), white, cell_count)


def render_synthetic_example(seed: int, cell_count: int, segments: Sequence[Segment]) -> Example:
    """Analyzes a hand-held walk through a scene with parallax, motion blur, noise and compression.

    Most scenes take their textures from `segments`, if there are any.
    """
    rng = np.random.default_rng([seed, 0])

    def sample_log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    log_times_s = np.arange(-0.1, CLIP_FRAMES / _FPS + 0.1, 0.002)
    shake = SineMixture.sample_random(
        [seed, 4], sample_log_uniform(0.002, 0.025) * np.ones(3), (0.7, sample_log_uniform(5, 40))
    )
    rates = shake.compute_derivative()(log_times_s)
    rates += rng.normal(0, sample_log_uniform(0.01, 0.2), 3) * (0.4, 1, 0.1)
    grid = CellGrid.from_display_size((16, 9), cell_count)
    height, width = (2 * side for side in grid.thumbnail_shape)
    scene = GyroScene(
        log_times_s,
        rates,
        seed,
        width,
        height,
        Lens.from_straightness(rng.uniform(1.0, 2.2), 1.0),
        readout_s=rng.uniform(0, 0.033),
        subject_fraction=rng.uniform(0.05, 0.35) * (rng.random() < 0.25),
        cutout_count=_CUTOUT_COUNT,
        sway_m=sample_log_uniform(0.001, 0.025),
        walk_m_s=tuple(sample_log_uniform(0.03, 1) * rng.normal(0, 1, 3) * (0.5, 0.03, 0.8)),
        photos=_sample_textures(seed, segments),
    )
    times_s = np.arange(CLIP_FRAMES) / _FPS
    focal_px = scene.lens.focal_xy[0] * np.hypot(width, height) / 2
    exposure_s = sample_log_uniform(0.002, 0.033)
    blurs_px = focal_px * exposure_s * rates[np.searchsorted(log_times_s, times_s)]
    defocus_sigma, noise_std = sample_log_uniform(0.3, 1.5), sample_log_uniform(0.3, 4)
    jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.uniform(25, 95))]
    lumas: list = []
    for frame, (pitch_px, yaw_px, _) in zip(scene.render(times_s), blurs_px, strict=True):
        luma = _apply_motion_blur(frame[..., 1], -yaw_px, pitch_px)
        luma = cv2.GaussianBlur(luma, (0, 0), defocus_sigma)
        luma = np.clip(luma + noise_std * rng.standard_normal(luma.shape, np.float32), 0, 255)
        _, jpeg = cv2.imencode(".jpg", luma.astype(np.uint8), jpeg_options)
        lumas.append(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
    return _analyze_clip(lumas, _FPS, 255, cell_count)


def _analyze_clip(
    lumas: Sequence[np.ndarray], fps: float, white: float, cell_count: int
) -> Example:
    """Returns the features of every frame but the last, with zero weight next to a cut."""
    height, width = lumas[0].shape
    layout = FrameLayout(width, height, (FULL_PLANE,), lumas[0].dtype, white)
    grid = CellGrid.from_display_size(layout.display_size, cell_count)
    fine_grid = grid._replace(shape=(2 * grid.shape[0], 2 * grid.shape[1]))
    timed = [(index / fps, layout.pad_planes([luma])[0]) for index, luma in enumerate(lumas)]
    (pairs, cells), (fine_pairs, fine_cells) = (
        MotionAnalyzer(get_executor(), layout, cell_grid).read_motion(timed)
        for cell_grid in (grid, fine_grid)
    )
    warps = list(Planner(grid.half_size, fps, _CROP).plan_warps(pairs))
    crops = np.array([warp.crop for warp in warps], np.float32)
    field_uv = np.array([warp.field_uv for warp in warps], np.float32)
    continues_shot = np.diff([warp.shot for warp in warps], prepend=-1) == 0

    # The correction removes the coarse fit, so the fine residual must be relative to that too.
    coarse_fit, fine_fit = (
        np.stack([pair.acceleration for pair in motion]) for motion in (pairs, fine_pairs)
    )
    fine_cells[..., 2:4] += fine_grid.evaluate_field(fine_fit - coarse_fit)
    for array in (cells, fine_cells):
        array[~(continues_shot[1:] & continues_shot[:-1]), ..., 4:] = 0
    features, fine_features = (
        np.array(_compute_flow_features(array, crops, field_uv)) for array in (cells, fine_cells)
    )
    fine_features[..., :4] /= 2
    return Example(features.astype(np.float16), fine_features.astype(np.float16))


def _sample_textures(seed: int, segments: Sequence[Segment]) -> list[np.ndarray]:
    rng = np.random.default_rng([seed, 9])
    if not segments or rng.random() >= _VIDEO_TEXTURE_PROBABILITY:
        return []
    sampled = (segments[index] for index in rng.integers(len(segments), size=3).tolist())
    return [image for segment in sampled for image in segment._replace(frame_count=1).decode_rgb()]


def _apply_motion_blur(luma: UInt8[np.ndarray, "h w"], x_px: float, y_px: float) -> np.ndarray:
    radius = int(max(abs(x_px), abs(y_px)) / 2) + 1
    phases, offsets = (
        np.linspace(-0.5, 0.5, 4 * radius + 1)[:, None],
        np.arange(-radius, radius + 1),
    )
    x, y = (np.maximum(1 - np.abs(offsets - phases * length), 0) for length in (x_px, y_px))
    return cv2.filter2D(luma, cv2.CV_32F, y.T @ x / len(phases))
