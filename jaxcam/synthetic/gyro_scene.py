"""A rolling-shutter camera with any lens, which rotates according to a gyro log."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from scipy.spatial.transform import Rotation, Slerp

from jaxcam.geometry.fields import compute_cell_centres
from jaxcam.geometry.lenses import Lens
from jaxcam.geometry.rotations import accumulate_rotations
from jaxcam.synthetic.renderer import CameraPoses, Renderer, Skybox, TexturedPlane
from jaxcam.synthetic.sines import SineMixture
from jaxcam.synthetic.textures import (
    Texture,
    generate_blob_mask,
    generate_fractal_noise,
    sample_photo_texture,
)

_GRAVITY_M_S2 = 9.81
_TEXTURE_SIDE = 512
_MAX_GRAIN = 30
_SUBSTEPS_PER_SAMPLE = 4
# RMS, as a fraction of the frame's height.
_SUBJECT_SWAY_FRACTION = 0.03
# The superellipse |u|^4 + |v|^4 < r^4 covers this fraction of its bounding square.
_SUPERELLIPSE_AREA = 0.927


@dataclass(frozen=True, eq=False)
class GyroScene:
    """A skybox, optionally with planes that show parallax and a subject as in a selfie.

    Args:
        times_s: The gyro log's sample times.
        rates: Radians per second about x right, y down and z forward, interpolated linearly.
        seed: Selects the textures, the planes and the sway.
        width: Frame width in pixels.
        height: Frame height in pixels.
        lens: The camera's projection.
        readout_s: Time to read all rows.
        subject_fraction: The fraction of the frame covered by a subject that moves with the camera.
        cutout_count: The number of planes at finite depths. With any, there is also a ground plane.
        sway_m: RMS of the camera's random translation along each axis.
        walk_m_s: The camera's constant velocity.
        photos: RGB images to crop the textures from. Without any, textures are procedural.
    """

    times_s: Float[np.ndarray, "samples"]
    rates: Float[np.ndarray, "samples 3"]
    seed: int = 0
    width: int = 640
    height: int = 360
    lens: Lens = Lens((1.4, 1.4))  # noqa: RUF009
    readout_s: float = 0.02
    subject_fraction: float = 0.0
    cutout_count: int = 0
    sway_m: float = 0.0
    walk_m_s: tuple[float, float, float] = (0.0, 0.0, 0.0)
    photos: Sequence[np.ndarray] = ()

    def render(self, times_s: Float[np.ndarray, "frames"]) -> UInt8[np.ndarray, "frames h w 3"]:
        """Returns the RGB frames whose middle rows are read at `times_s`."""
        renderer, subject = self._renderer_and_subject
        frames = renderer.render_frames(self._get_row_times(times_s), self._compute_poses)
        if self.subject_fraction:
            self._draw_subject(frames, subject, np.asarray(times_s))
        return frames

    def simulate_accelerometer(self, up: Float[np.ndarray, "3"]) -> Float[np.ndarray, "samples 3"]:
        """Returns the readings in m/s² at `times_s`. `up` is a unit vector in the axes at 0 s."""
        poses = self._compute_poses(self.times_s)
        velocities = np.gradient(poses.position_m, self.times_s, axis=0, edge_order=2)
        forces = np.gradient(velocities, self.times_s, axis=0) + _GRAVITY_M_S2 * up
        return np.einsum("nji,nj->ni", poses.world_from_camera, forces)

    def compute_elevations(
        self, times_s: Float[np.ndarray, "frames"], up: Float[np.ndarray, "3"]
    ) -> Float[np.ndarray, "frames h w"]:
        """Returns the sine of each pixel's angle above the horizon, in the frames of `render`."""
        row_times_s = self._get_row_times(times_s)
        row_ups = self._world_from_camera(row_times_s.ravel()).inv().apply(up)
        return np.einsum("hwi,fhi->fhw", self._rays, row_ups.reshape(*row_times_s.shape, 3))

    def _get_row_times(self, times_s: np.ndarray) -> Float[np.ndarray, "frames h"]:
        row_delays_s = self.readout_s * ((np.arange(self.height) + 0.5) / self.height - 0.5)
        return np.add.outer(times_s, row_delays_s).clip(self.times_s[0], self.times_s[-1])

    @cached_property
    def _rays(self) -> Float[np.ndarray, "h w 3"]:
        size = np.array([self.width, self.height])
        pixels_uv = compute_cell_centres(self.height, self.width)
        return self.lens.unproject_points(pixels_uv * size / np.hypot(*size))

    def _compute_poses(self, times_s: Float[np.ndarray, "rows"]) -> CameraPoses:
        sway = SineMixture.sample_random([self.seed, 2], np.full(3, self.sway_m), (0.7, 6.0))
        position_m = sway(times_s) + np.outer(times_s, self.walk_m_s)
        return CameraPoses(self._world_from_camera(times_s).as_matrix(), position_m)

    def _draw_subject(self, frames: np.ndarray, subject: Texture, times_s: np.ndarray) -> None:
        """Composites `subject` onto `frames` in place, in image coordinates."""
        rms_px = np.full(2, _SUBJECT_SWAY_FRACTION * self.height)
        shifts_xy = SineMixture.sample_random([self.seed, 3], rms_px, (0.3, 3.0))(times_s)
        for frame, shift_xy in zip(frames, shifts_xy, strict=True):
            matrix = np.column_stack([np.eye(2), shift_xy])
            rgba = cv2.warpAffine(subject, matrix, frame.shape[1::-1], flags=cv2.INTER_CUBIC)
            frame[:] = np.minimum(rgba[..., :3] + (1 - rgba[..., 3:] / 255) * frame, 255)

    @property
    def _focal_px(self) -> float:
        return self.lens.focal_xy[0] * float(np.hypot(self.width, self.height)) / 2

    @cached_property
    def _world_from_camera(self) -> Slerp:
        """The integral of `rates`. World axes are the camera's at time 0."""
        sample_count = len(self.times_s)
        knot_count = _SUBSTEPS_PER_SAMPLE * (sample_count - 1) + 1
        knots_s = np.interp(
            np.arange(knot_count) / _SUBSTEPS_PER_SAMPLE, range(sample_count), self.times_s
        )
        midpoints_s = (knots_s[1:] + knots_s[:-1]) / 2
        rates = np.stack([np.interp(midpoints_s, self.times_s, axis) for axis in self.rates.T], -1)
        rotations = accumulate_rotations(rates * np.diff(knots_s)[:, None])
        rotations = rotations[np.abs(knots_s).argmin()].T @ rotations
        return Slerp(knots_s, Rotation.from_matrix(rotations))

    @cached_property
    def _renderer_and_subject(self) -> tuple[Renderer, Texture]:
        """Built together, because they draw from one generator."""
        rng, opaque = np.random.default_rng([self.seed, 1]), np.ones((_TEXTURE_SIDE,) * 2)
        skybox = Skybox(self._generate_texture(rng, opaque), 0.7 * self._focal_px)

        pixels_uv = compute_cell_centres(self.height, self.width)
        radii = (pixels_uv**4).sum(axis=-1) ** 0.25
        inset_px = (np.sqrt(self.subject_fraction / _SUPERELLIPSE_AREA) - radii) * self.height / 2
        subject = self._generate_texture(rng, np.clip(inset_px, 0, 1))

        planes = []
        if self.cutout_count:
            texel_from_world = np.array([[0.12, 0, 0], [0, 0, 0.04], [0, 1, 0]]) * self._focal_px
            texture, centre_m = self._generate_texture(rng, opaque), np.array([0, 1.5, 0])
            planes.append(
                TexturedPlane(texture, texel_from_world, centre_m, np.zeros(3), is_ground=True)
            )
        depths_m = np.exp(rng.uniform(np.log(1.5), np.log(25), self.cutout_count))
        planes += [self._generate_cutout(rng, depth_m) for depth_m in np.sort(depths_m)[::-1]]

        return Renderer(self._rays, planes, skybox), subject

    def _generate_cutout(self, rng: np.random.Generator, depth_m: float) -> TexturedPlane:
        offsets_xy = compute_cell_centres(_TEXTURE_SIDE, _TEXTURE_SIDE) * _TEXTURE_SIDE / 2
        alpha = generate_blob_mask(rng, offsets_xy, rng.uniform(0.5, 1.5) * _TEXTURE_SIDE)
        # The renderer repeats a texture's edge, which must therefore be transparent.
        alpha = np.pad(alpha[2:-2, 2:-2], 2)
        tilt = Rotation.from_rotvec(rng.normal(0, 0.4, 3)).as_matrix()
        texels_per_m = rng.uniform(0.7, 1) * self._focal_px / depth_m
        centre_m = depth_m * np.array([rng.uniform(-0.7, 0.7), rng.uniform(-0.3, 0.15), 1])
        velocity_m_s = rng.normal(0, 0.4, 3) * (1, 0.2, 1) * (rng.random() < 0.25)
        texture = self._generate_texture(rng, alpha)
        return TexturedPlane(texture, tilt * texels_per_m, centre_m, velocity_m_s)

    def _generate_texture(self, rng: np.random.Generator, alpha: np.ndarray) -> Texture:
        # Four small crops have more detail than one large crop.
        tile_height, tile_width = (-(-side // 2) for side in alpha.shape)
        tiles = [sample_photo_texture(rng, tile_height, tile_width, self.photos) for _ in range(4)]
        rgb = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
        grain = rng.uniform(0, _MAX_GRAIN) * generate_fractal_noise(rng, *rgb.shape[:2])
        rgb = np.clip(rgb + grain[..., None], 0, 255)[: len(alpha), : alpha.shape[1]]
        return (np.dstack([rgb, np.full(alpha.shape, 255)]) * alpha[..., None]).astype(np.uint8)
