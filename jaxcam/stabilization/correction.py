"""Solves for the warps that stabilize a trajectory.

Lengths are in half-diagonals of the displayed frame, from its centre. A warp is backward: the
output point `uv` shows the source point `crop * half_size * uv + field(uv)`. The field is a rigid
camera correction plus a small non-rigid one for parallax, perspective and rolling shutter. Both
are linear in their coefficients, so the crop is an exact linear constraint on the rigid part.
"""

import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.stabilization.border import Border, Field
from jaxcam.stabilization.path_solver import (
    compute_upper_envelope,
    fuse_with_differences,
    solve_constrained_correction,
    solve_correction,
)
from jaxcam.stabilization.smoothing import SmoothingPolicy
from jaxcam.stabilization.trajectory import Trajectory

# Above a frequency of 1 / (2 pi _CROSSOVER_S), the acceleration fit overrides the velocity fit.
_CROSSOVER_S = 0.15
_DISCONTINUITY_RANGE = (0.005, 0.01)
_MAX_STRAIN = 0.06
_NON_RIGID_MARGIN_FRACTION = 0.7
_STIFFENING_ITERATIONS = 4
# The weight of a pair with full support, relative to a match against a keyframe.
_LOOP_STIFFNESS = 20.0
_FULL_SUPPORT = 0.05

_NODES, _COEFFICIENTS_FROM_NODES = fields.build_quadrature()
_NODE_BASIS = fields.evaluate_basis(_NODES)
_NODE_GRADIENTS = fields.evaluate_basis_gradients(_NODES)


def compute_required_margins(
    trajectory: Trajectory, policy: SmoothingPolicy, border: Border
) -> Float[np.ndarray, "frames"]:
    """Returns, for each frame, the fraction of the view that cancelling its shake would cost."""
    modes, intervals_s = _build_rigid_modes(trajectory.half_size), trajectory.intervals_s
    motion = _compute_output_motion(trajectory, _create_zero_field(trajectory), 1.0)
    constants = policy.get_shake_constants(intervals_s)
    path = solve_correction(-_project_onto_modes(motion, modes), intervals_s, constants)
    return border.compute_required_margins(np.tensordot(path, modes, 1))


def solve_warp_field(
    trajectory: Trajectory,
    crop: float,
    policy: SmoothingPolicy,
    border: Border,
    gyro_field: Field | None = None,
) -> Field:
    """Returns each frame's field, starting from `gyro_field`. `border` stays in the source."""
    half_size = trajectory.half_size
    rigid = non_rigid = _create_zero_field(trajectory)
    if crop >= 1:
        return rigid
    if gyro_field is not None:
        modes = _build_rigid_modes(half_size)
        rigid = np.tensordot(_project_onto_modes(gyro_field, modes), modes, 1)
        excess = _compute_margin_excess(gyro_field - rigid, border.get_margins(crop), border)
        envelope = compute_upper_envelope(excess, trajectory.intervals_s)
        non_rigid = (gyro_field - rigid) / envelope[:, None, None]
    rigid = _solve_rigid_part(trajectory, crop, policy, border, rigid, non_rigid)
    margins = border.get_margins(crop) - border.compute_used_margins(non_rigid)
    addition = _solve_non_rigid_part(trajectory, crop, policy, border, rigid + non_rigid, margins)
    non_rigid = non_rigid + addition
    # The non-rigid part has moved the border, which changes the rigid part's constraints.
    return _solve_rigid_part(trajectory, crop, policy, border, rigid, non_rigid) + non_rigid


def fit_rigid_motion(field: Field, half_size: np.ndarray) -> Float[np.ndarray, "frames 3"]:
    """Returns the least-squares translation of `field`, and its roll in radians."""
    # The linear basis function is sqrt(3) times the coordinate.
    return _project_onto_modes(field, _build_rigid_modes(half_size)) * (1, 1, np.sqrt(3))


def compute_view_range(trajectory: Trajectory, field: Field, crop: float) -> float:
    """Returns how far the view still moves after the warp, in half-diagonals of the source."""
    motion = _compute_output_motion(trajectory, field, crop)
    shifts = _project_onto_modes(motion, _build_rigid_modes(trajectory.half_size))
    return float(np.linalg.norm(np.ptp(np.cumsum(shifts, axis=0), axis=0)))


def _create_zero_field(trajectory: Trajectory) -> Field:
    return np.zeros((len(trajectory.intervals_s) + 1, fields.TERM_COUNT, 2))


def _solve_rigid_part(
    trajectory: Trajectory,
    crop: float,
    policy: SmoothingPolicy,
    border: Border,
    rigid: Field,
    non_rigid: Field,
) -> Field:
    half_size, intervals_s = trajectory.half_size, trajectory.intervals_s
    modes = _build_rigid_modes(half_size)
    # Linearize around the current warp. A backward warp moves the image the opposite way.
    motion = -_compute_output_motion(trajectory, rigid + non_rigid, crop) - np.diff(rigid, axis=0)
    # A rigid motion is linear along a side, so constraining both ends constrains all of it.
    constraints = border.compute_used_margins(modes).T
    path = solve_constrained_correction(
        _project_onto_modes(motion, modes),
        intervals_s,
        policy.get_camera_constants(intervals_s),
        constraints,
        border.get_margins(crop) - border.compute_used_margins(non_rigid),
    )
    return np.tensordot(path, modes, 1)


def _solve_non_rigid_part(
    trajectory: Trajectory,
    crop: float,
    policy: SmoothingPolicy,
    border: Border,
    current_field: Field,
    margins: np.ndarray,
) -> Field:
    half_size, intervals_s = trajectory.half_size, trajectory.intervals_s
    modes = _build_rigid_modes(half_size)
    motion = -_compute_output_motion(trajectory, current_field, crop)
    motion -= np.tensordot(_project_onto_modes(motion, modes), modes, 1)
    is_low_order = fields.DEGREES <= 2
    term_groups = (
        (is_low_order, policy.get_perspective_constants(intervals_s)),
        (~is_low_order, policy.get_high_order_constants()),
    )
    stiffness, excess = np.ones(len(current_field)), np.ones(len(current_field))
    field = np.empty_like(current_field)
    for _ in range(_STIFFENING_ITERATIONS):
        # Stiffness removes a correction's low frequencies first, which are the least visible.
        stiffness *= excess**4
        for terms, constants in term_groups:
            displacements = motion[:, terms].reshape(len(motion), -1)
            solution = solve_correction(displacements, intervals_s, constants, stiffness=stiffness)
            field[:, terms] = solution.reshape(len(field), -1, 2)
        strain_excess = _compute_strain(field, half_size) / (crop * _MAX_STRAIN)
        margin_excess = _compute_margin_excess(field, margins, border)
        excess = compute_upper_envelope(np.maximum(strain_excess, margin_excess), intervals_s)
    return field / excess[:, None, None]


def _compute_strain(field: Field, half_size: np.ndarray) -> Float[np.ndarray, "frames"]:
    jacobian = _compute_jacobian(field, half_size)
    stretch = jacobian[..., 0, 0] - jacobian[..., 1, 1]
    shear = jacobian[..., 0, 1] + jacobian[..., 1, 0]
    return np.sqrt((stretch**2 + shear**2).mean(axis=1))


def _compute_margin_excess(
    field: Field, margins: np.ndarray, border: Border
) -> Float[np.ndarray, "frames"]:
    """Returns the ratio of the margin that `field` uses to the part that it may use, at least 1."""
    used_fraction = (border.compute_used_margins(field) / margins).max(axis=1)
    return np.maximum(used_fraction / _NON_RIGID_MARGIN_FRACTION, 1)


def _compute_output_motion(trajectory: Trajectory, field: Field, crop: float) -> np.ndarray:
    """Returns the displacements between output frames, as fields in source lengths."""
    half_size, intervals_s = trajectory.half_size, trajectory.intervals_s[:, None, None]
    source = crop * half_size * _NODES + _NODE_BASIS @ field
    source_basis = fields.evaluate_basis(np.clip(source[:-1] / half_size, -1, 1))
    forward = source_basis @ trajectory.velocity
    backward = source_basis @ trajectory.acceleration - forward
    jacobian = np.eye(2) + _compute_jacobian(field, half_size) / crop

    to_next = _solve_2x2(jacobian[1:], source[:-1] + forward - source[1:])
    to_previous = _solve_2x2(jacobian[:-2], (source[:-1] + backward)[1:] - source[:-2])
    velocity = to_next / intervals_s
    change = velocity[1:] + to_previous / intervals_s[:-1]
    fused = _fuse_velocity(velocity, change, trajectory.intervals_s)
    displacements = _close_loops(fused * intervals_s, trajectory, source[:-1], source_basis)
    return _COEFFICIENTS_FROM_NODES @ displacements


def _close_loops(
    displacements: Float[np.ndarray, "frames-1 nodes 2"],
    trajectory: Trajectory,
    source: Float[np.ndarray, "frames-1 nodes 2"],
    source_basis: Float[np.ndarray, "frames-1 nodes terms"],
) -> Float[np.ndarray, "frames-1 nodes 2"]:
    """Corrects `displacements`, so that their sums agree with the matches against keyframes."""
    matches = {index: match for index, match in enumerate(trajectory.keyframe_matches) if match}
    # A pair with less support takes more of the correction.
    weights = _LOOP_STIFFNESS * np.clip(trajectory.support / _FULL_SUPPORT, 1e-4, 1)
    result = displacements.reshape(len(displacements), -1).copy()
    # Older keyframes come last, because their matches span those of newer ones.
    for keyframe_s in sorted({match.keyframe_s for match in matches.values()}, reverse=True):
        indices = [index for index, match in matches.items() if match.keyframe_s == keyframe_s]
        span, offsets = slice(indices[0], indices[-1]), np.subtract(indices, indices[0])
        # The image moves opposite to the keyframe position that a node shows.
        shown = source[indices] + source_basis[indices] @ [matches[i].field for i in indices]
        error = -np.cumulative_sum(result[span], axis=0, include_initial=True)
        error[offsets] -= shown.reshape(len(indices), -1)
        is_matched = np.bincount(offsets).astype(float)
        drift = fuse_with_differences(error, 0 * error[1:], is_matched, weights[span])
        result[span] += np.diff(drift, axis=0)
    return result.reshape(displacements.shape)


def _fuse_velocity(velocity: np.ndarray, change: np.ndarray, intervals_s: np.ndarray) -> np.ndarray:
    """Combines measurements of `velocity` and of its `change`, each [frames, nodes, 2]."""
    durations_s = (intervals_s[1:] + intervals_s[:-1]) / 2
    # A velocity jump without a matching acceleration means that the fit has switched objects, such
    # as to a hand across the lens. Smoothing it would displace the background, so it is removed.
    jump = np.diff(velocity, axis=0) - change
    magnitude = np.sqrt((jump**2).sum(axis=2).mean(axis=1)) * durations_s
    jump *= np.interp(magnitude, _DISCONTINUITY_RANGE, (0, 1))[:, None, None]
    continuous = np.concatenate([velocity[:1], velocity[1:] - np.cumsum(jump, axis=0)])
    column_count = velocity[0].size
    fused = fuse_with_differences(
        continuous.reshape(-1, column_count),
        change.reshape(-1, column_count),
        intervals_s,
        _CROSSOVER_S**2 / durations_s,
    )
    return fused.reshape(velocity.shape)


def _compute_jacobian(field: Field, half_size: np.ndarray) -> Float[np.ndarray, "frames nodes 2 2"]:
    return np.stack([_NODE_GRADIENTS[axis] @ field / half_size[axis] for axis in (0, 1)], axis=-1)


def _solve_2x2(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Uses Cramer's rule, which avoids a LAPACK call for every node of every frame."""
    (a, b), (c, d) = np.moveaxis(matrix, (-2, -1), (0, 1))
    x, y = np.moveaxis(vector, -1, 0)
    return np.stack([d * x - b * y, a * y - c * x], axis=-1) / (a * d - b * c)[..., None]


def _build_rigid_modes(half_size: np.ndarray) -> Float[np.ndarray, "3 terms 2"]:
    """Returns orthonormal fields: a translation in x, a translation in y, and a roll."""
    modes = np.zeros((3, fields.TERM_COUNT, 2))
    modes[0, 0, 0] = modes[1, 0, 1] = 1
    modes[2, 1, 1], modes[2, 2, 0] = half_size[0], -half_size[1]
    return modes


def _project_onto_modes(field: np.ndarray, modes: np.ndarray) -> Float[np.ndarray, "frames 3"]:
    return np.einsum("ftc,mtc->fm", field, modes)
