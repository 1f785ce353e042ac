"""Pre-stabilization: a virtual camera with a global shutter, whose angular velocity is smooth."""

import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.geometry.lenses import Points
from jaxcam.geometry.rotations import rotate_vectors
from jaxcam.stabilization.border import FULL_EXTENT, ViewExtent
from jaxcam.stabilization.gyro.camera import COEFFICIENTS_FROM_NODES, NODES, Camera
from jaxcam.stabilization.path_solver import TimeConstants, solve_constrained_correction

PerFrame = Float[np.ndarray, "frames"]

# The ends and the midpoint of each side, and their outward normals.
_BORDER_NORMALS = np.repeat([[-1, 0], [1, 0], [0, -1], [0, 1]], 3, axis=0)
_BORDER_UV = _BORDER_NORMALS + np.tile([-1, 0, 1], 4)[:, None] * np.abs(_BORDER_NORMALS[:, ::-1])
_MIN_MARGIN_FRACTION = 0.2
_FINITE_DIFFERENCE_RAD = 1e-4


def solve_rotation_field(
    camera: Camera,
    times_s: PerFrame,
    intervals_s: Float[np.ndarray, "frames-1"],
    confidence: PerFrame,
    crop: float,
    constants: TimeConstants,
    view_extent: ViewExtent = FULL_EXTENT,
) -> Float[np.ndarray, "frames terms 2"]:
    """Returns each frame's backward warp to the virtual camera, as `correction` defines a field.

    Rotations are added as if they commuted, and the border is linearized. `correction` then solves
    the translation and roll again on the exact motion, which removes both errors.
    """
    if crop >= 1:
        return np.zeros((len(times_s), fields.TERM_COUNT, 2))
    lens, border_xy = camera.lens, crop * camera.half_size * _BORDER_UV * view_extent

    def project_onto_normals(shift_xy: Points) -> np.ndarray:
        return (shift_xy / camera.half_size * _BORDER_NORMALS).sum(axis=-1)

    deltas = _FINITE_DIFFERENCE_RAD * np.eye(3)[:, None]
    perturbed_xy = lens.project_rays(rotate_vectors(lens.unproject_points(border_xy)[None], deltas))
    constraints = project_onto_normals(perturbed_xy - border_xy).T / _FINITE_DIFFERENCE_RAD
    skew = project_onto_normals(
        _compute_shutter_shift(camera, border_xy[None], times_s, confidence)
    )
    margins = 1 - crop * np.abs(_BORDER_NORMALS) @ view_extent
    bounds = np.maximum(margins - skew, _MIN_MARGIN_FRACTION * margins)
    rotations = camera.compute_rotation(times_s[:-1], times_s[1:])
    rotations *= np.minimum(confidence[1:], confidence[:-1])[:, None]
    corrections = solve_constrained_correction(
        rotations, intervals_s, constants, constraints, bounds
    )

    view_xy = crop * camera.half_size * NODES
    rays = rotate_vectors(lens.unproject_points(view_xy)[None], corrections[:, None])
    source_xy = lens.project_rays(rays)
    source_xy += _compute_shutter_shift(camera, source_xy, times_s, confidence)
    return COEFFICIENTS_FROM_NODES @ (source_xy - view_xy)


def compute_vibration_shift(
    camera: Camera,
    source_xy: Float[np.ndarray, "frames points 2"],
    times_s: PerFrame,
    confidence: PerFrame,
) -> Float[np.ndarray, "frames points 2"]:
    """Returns the part of the rolling shutter's shift that varies too fast for a field."""
    times_s = times_s[:, None]
    readout_times_s = camera.compute_readout_times(source_xy, times_s)
    nodes = np.polynomial.legendre.leggauss(16)[0]
    half_readout_s = sum(map(abs, camera.readout_xy_s)) / 2 + 1e-9
    node_rotations = camera.compute_rotation(times_s, times_s + half_readout_s * nodes)
    coefficients = np.linalg.pinv(fields.evaluate_polynomials(nodes)) @ node_rotations
    positions = np.clip((readout_times_s - times_s) / half_readout_s, -1, 1)
    smooth = fields.evaluate_polynomials(positions) @ coefficients
    residual = confidence[:, None, None] * (
        camera.compute_rotation(times_s, readout_times_s) - smooth
    )
    rays = rotate_vectors(camera.lens.unproject_points(source_xy), -residual)
    return camera.lens.project_rays(rays) - source_xy


def _compute_shutter_shift(
    camera: Camera, xy: Points, times_s: PerFrame, confidence: PerFrame
) -> Points:
    """Returns the offset of `xy` from its position under a global shutter with a fixed lens."""
    rays = camera.lens.unproject_points(xy)
    shifted_xy = camera.project_into_frame(rays, times_s[:, None], times_s[:, None])
    return confidence[:, None, None] * (shifted_xy - xy)
