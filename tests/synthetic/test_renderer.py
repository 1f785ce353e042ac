import numpy as np
import pytest

from jaxcam.synthetic.renderer import CameraPoses, Renderer, Skybox, TexturedPlane

pytestmark = pytest.mark.unoptimized

SIDE = 8
RAYS = np.dstack([*np.meshgrid(*[np.arange(SIDE) - SIDE / 2] * 2), np.full((SIDE, SIDE), 10)]) / 10
TEXTURES = np.random.default_rng(0).integers(0, 256, (2, SIDE, SIDE, 4), np.uint8)
TEXTURES[..., 3] = 255
SKYBOX = Skybox(np.full((SIDE, SIDE, 4), 200, np.uint8), 10)


def build_plane(texture, depth_m):
    """Returns a plane that faces the camera, with one texel per pixel."""
    texel_from_world = np.diag([10 / depth_m, 10 / depth_m, 1])
    return TexturedPlane(texture, texel_from_world, np.array([0, 0, depth_m]), np.zeros(3))


def render_frame(planes, position_m=(0, 0, 0)):
    poses = CameraPoses(np.tile(np.eye(3), (SIDE, 1, 1)), np.tile(position_m, (SIDE, 1)) * 1.0)
    return Renderer(RAYS, planes, SKYBOX).render_frames(np.zeros((1, SIDE)), lambda _: poses)[0]


@pytest.mark.parametrize("order", [1, -1])
def test_nearest_opaque_plane_is_visible_in_either_order(order):
    planes = [build_plane(TEXTURES[0], 5.0), build_plane(TEXTURES[1], 2.0)]
    np.testing.assert_array_equal(render_frame(planes[::order]), TEXTURES[1, ..., :3])


def test_parallax_is_focal_length_times_baseline_over_depth():
    planes = [build_plane(TEXTURES[0], 5.0), build_plane(TEXTURES[1], -2.0)]
    frame = render_frame(planes, position_m=(1, 0, 0))
    np.testing.assert_array_equal(frame[:, :-2], TEXTURES[0, :, 2:, :3])


def test_translucent_planes_composite_over_skybox():
    texture = np.full((SIDE, SIDE, 4), (20, 20, 20, 51), np.uint8)
    frame = render_frame([build_plane(texture, 5.0), build_plane(texture, 2.0)])
    np.testing.assert_array_equal(frame, 20 + 0.8 * (20 + 0.8 * 200))
