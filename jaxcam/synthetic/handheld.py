"""A shaking, panning pinhole camera in front of textured planes at four depths."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, UInt8
from scipy.spatial.transform import Rotation

from jaxcam.synthetic import textures
from jaxcam.synthetic.renderer import CameraPoses, Renderer, TexturedPlane
from jaxcam.synthetic.sines import SineMixture

_SHAKE_BAND_HZ = 0.8, 7.0
# RMS of pitch, yaw and roll (radians) and of x and y (metres), per radian of `shake_rad`.
_SHAKE_SCALES = np.array([1.0, 1.0, 0.7, 0.8, 0.8])
# A texture's size relative to the frame's.
_TEXTURE_SCALE = 1.9


@dataclass(frozen=True)
class HandheldScene:
    """A sky, a skyline, a hedge and a moving balloon, seen through a rolling shutter.

    Args:
        seed: Selects the textures and the shake.
        width: Frame width in pixels.
        height: Frame height in pixels.
        shake_rad: RMS shake about each of pitch and yaw. With 0, the same seed gives the
            ground-truth stable clip.
        pan_rad_s: Constant yaw rate. At the default, the textures fill the view for about 6 s.
        readout_s: Time from the first row to the last.
        subject_radius: The balloon's radius, as a fraction of `height`.
    """

    seed: int = 0
    width: int = 640
    height: int = 360
    shake_rad: float = 0.012
    pan_rad_s: float = 0.05
    readout_s: float = 0.02
    subject_radius: float = 0.14

    @property
    def focal_px(self) -> float:
        return 0.9 * max(self.width, self.height)

    def render(self, times_s: Float[np.ndarray, "frames"]) -> UInt8[np.ndarray, "frames h w 3"]:
        """Returns the RGB frames whose middle rows are read at `times_s`."""
        row_delays_s = self.readout_s * np.linspace(-0.5, 0.5, self.height)
        row_times_s = np.add.outer(times_s, row_delays_s)
        return self._renderer.render_frames(row_times_s, self._compute_poses)

    def _compute_poses(self, times_s: Float[np.ndarray, "rows"]) -> CameraPoses:
        rms = self.shake_rad * _SHAKE_SCALES
        shake = SineMixture.sample_random([self.seed, 0], rms, _SHAKE_BAND_HZ)
        pitch, yaw, roll, x, y = shake(times_s).T
        angles = np.column_stack([roll, pitch, yaw + self.pan_rad_s * times_s])
        position_m = np.column_stack([x, y, np.zeros_like(x)])
        return CameraPoses(Rotation.from_euler("zxy", angles).as_matrix(), position_m)

    @cached_property
    def _renderer(self) -> Renderer:
        def build_plane(
            texture: textures.Texture, depth_m: float, widths_per_s: tuple[float, float] = (0, 0)
        ) -> TexturedPlane:
            """The plane faces the camera, with one texel per pixel."""
            texels_per_m = self.focal_px / depth_m
            velocity_m_s = np.append(widths_per_s, 0) * self.width / texels_per_m
            texel_from_world = np.diag([texels_per_m, texels_per_m, 1])
            return TexturedPlane(texture, texel_from_world, np.array([0, 0, depth_m]), velocity_m_s)

        rng = np.random.default_rng([self.seed, 1])
        shape = int(_TEXTURE_SCALE * self.height), int(1.3 * _TEXTURE_SCALE * self.width)
        radius = int(self.subject_radius * self.height)
        planes = [
            build_plane(textures.generate_sky(rng, *shape), 1000.0),
            build_plane(textures.generate_skyline(rng, *shape), 40.0),
            build_plane(textures.generate_hedge(rng, *shape), 5.0),
            build_plane(textures.generate_balloon(rng, *shape, radius), 4.0, (0.1, -0.02)),
        ]
        x, y = np.meshgrid(
            *(np.arange(size) - (size - 1) / 2 for size in (self.width, self.height))
        )
        return Renderer(np.dstack([x, y, np.full_like(x, self.focal_px)]) / self.focal_px, planes)
