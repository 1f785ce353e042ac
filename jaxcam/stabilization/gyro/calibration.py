"""Fits the clock, the axes, the lens and the readout time to the flow.

The fit uses the accelerations of points, in which uniform camera translation and the gyro's bias
cancel. It samples only the image regions that have agreed best with it over several frames.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.ndimage import uniform_filter1d

from jaxcam.geometry.lenses import Lens
from jaxcam.geometry.rotations import rotate_vectors
from jaxcam.io.gyro.log import GyroLog
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.gyro.camera import Camera, RateIntegral
from jaxcam.stabilization.gyro.clock_search import ClockMapping, search_clock_mappings
from jaxcam.stabilization.gyro.segments import FlowSegment

MIN_EXPLAINED_FRACTION = 0.8
"""A log that explains less of the background's acceleration energy is rejected."""

_CANDIDATE_COUNT, _REFINED_CANDIDATE_COUNT = 12, 2
_FOCAL_LENGTHS = 0.6, 0.9, 1.3, 1.9, 3.0, 5.0, 9.0
# All signed permutations. A log may be left-handed, or the video mirrored.
_AXIS_MAPPINGS = np.array(
    [
        np.diag(signs)[list(order)]
        for order in permutations(range(3))
        for signs in product((1, -1), repeat=3)
    ]
)
_RESAMPLING_COUNT, _UPDATES_PER_SAMPLING, _SAMPLE_COUNT = 5, 2, 2000
_MAX_ROTATION_RAD, _MIN_ENERGY_RATIO, _MIN_OUTLIER_SCORE = 1.0, 3.0, 0.01
# Of the cells with valid flow. A large subject occludes most of the background.
_BACKGROUND_QUANTILE = 0.04
_AGREEMENT_FRAMES = 9
_BIAS_PRIOR_STD = 0.02
# In half-diagonals.
_FLOW_NOISE, _MIN_INFORMATIVE_SHAKE = 2e-4, 1e-3
# Neighbouring samples have correlated errors, so they count as this many against the priors.
_EFFECTIVE_SAMPLE_COUNT = 300


class Calibration(NamedTuple):
    camera: Camera
    explained_fraction: float
    """Of the background's acceleration energy. It is 0 if there is too little motion."""


class _Tracks(NamedTuple):
    times_s: Float[np.ndarray, "*points 3"]
    xy: Float[np.ndarray, "*points 2"]
    backward_xy: Float[np.ndarray, "*points 2"]
    forward_xy: Float[np.ndarray, "*points 2"]
    weight_xy: Float[np.ndarray, "*points 2"]

    @property
    def acceleration_xy(self) -> np.ndarray:
        return self.backward_xy + self.forward_xy

    @property
    def confidence(self) -> Float[np.ndarray, "*points"]:
        return np.sqrt(self.weight_xy.min(axis=-1))

    def compute_energy(self, xy: np.ndarray) -> Float[np.ndarray, "*points"]:
        weighted = self.weight_xy * (xy**2 + _FLOW_NOISE**2)
        return weighted[..., 0] + weighted[..., 1]

    def sample_points(self, weights: np.ndarray) -> "_Tracks":
        """Draws a systematic sample, which is deterministic, in proportion to `weights`."""
        cumulative = np.cumsum(weights)
        quantiles = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
        indices = np.searchsorted(cumulative, quantiles * cumulative[-1])
        return _Tracks(*(array.reshape(weights.size, -1)[indices] for array in self))

    def compute_errors(self, camera: Camera) -> list[np.ndarray]:
        """Returns the reprojection errors in the previous frame and in the next frame."""
        from_s = camera.compute_readout_times(self.xy, self.times_s[..., 1])
        rays, errors = camera.unproject_points(self.xy, from_s), []
        for frame, flow_xy in ((0, self.backward_xy), (2, self.forward_xy)):
            to_s = camera.compute_readout_times(self.xy + flow_xy, self.times_s[..., frame])
            errors.append(self.xy + flow_xy - camera.project_rays(rays, from_s, to_s))
        return errors


def calibrate_camera(
    log: GyroLog,
    segments: Sequence[FlowSegment],
    grid: CellGrid,
    lens: Lens | None,
    readout_xy_s: tuple[float, float] | None,
) -> Calibration:
    """Returns the best fit of `log` to `segments`. `lens` and `readout_xy_s` are fixed if given."""
    angles, flow = RateIntegral(log), FlowSegment(*map(np.concatenate, zip(*segments, strict=True)))
    arrays = flow.times_s[:, None, None], grid.centres_xy, flow.backward_xy, flow.forward_xy
    shape = flow.weight_xy.shape[:3]
    tracks = _Tracks(
        *(np.broadcast_to(x, (*shape, x.shape[-1]))[:, ::2, ::2] for x in (*arrays, flow.weight_xy))
    )
    clocks = search_clock_mappings(angles, segments, _CANDIDATE_COUNT)
    if log.frame_times_s is not None:
        clocks.append(ClockMapping(float(log.frame_times_s[0]), 0.0))
    # Half of the sample comes from outliers, in case the dominant motion is a subject's.
    confidence = tracks.confidence + 1e-9
    outliers = confidence * (flow.outlier_score[:, ::2, ::2, 0] + _MIN_OUTLIER_SCORE)
    sample = tracks.sample_points(confidence / confidence.sum() + outliers / outliers.sum())
    candidates = [_search_axes(angles, clock, sample, grid.half_size, lens) for clock in clocks]
    results = []
    for camera, _ in sorted(candidates, key=lambda entry: -entry[1])[:_REFINED_CANDIDATE_COUNT]:
        initial = replace(camera, readout_xy_s=readout_xy_s or (0.0, 0.0))
        results.append(_refine_camera(initial, tracks, lens is None, readout_xy_s is None))
        if results[-1].explained_fraction > (1 + MIN_EXPLAINED_FRACTION) / 2:
            break
    return max(results, key=lambda result: result.explained_fraction)


def _search_axes(
    angles: RateIntegral,
    clock: ClockMapping,
    tracks: _Tracks,
    half_size: np.ndarray,
    lens: Lens | None,
) -> tuple[Camera, float]:
    """Returns the best axis mapping and lens, scored only by the points that they explain."""
    previous, current, following = np.moveaxis(
        angles(clock.offset_s + (1 + clock.drift) * tracks.times_s), 1, 0
    )
    # Read as radians, a log in degrees implies an implausibly fast rotation.
    may_be_radians = np.abs(current - previous).mean() < _MAX_ROTATION_RAD
    units = [np.pi / 180, 1.0] if may_be_radians else [np.pi / 180]
    mappings = np.concatenate([unit * _AXIS_MAPPINGS for unit in units])
    accelerations = (previous - 2 * current + following) @ mappings.mT
    energy, results = tracks.compute_energy(tracks.acceleration_xy), []
    lenses = [lens] if lens else [Lens.from_straightness(focal, 0.6) for focal in _FOCAL_LENGTHS]
    for candidate in lenses:
        perturbed = rotate_vectors(
            candidate.unproject_points(tracks.xy)[:, None], -1e-4 * np.eye(3)
        )
        jacobian = (candidate.project_rays(perturbed) - tracks.xy[:, None]) / 1e-4
        predicted = (accelerations.swapaxes(0, 1) @ jacobian).swapaxes(0, 1)
        residual = tracks.compute_energy(tracks.acceleration_xy - predicted)
        scores = np.log(np.maximum(energy / (_MIN_ENERGY_RATIO * residual + 1e-30), 1)).mean(axis=1)
        # The negated mapping's score estimates what chance contributes.
        scores -= scores.reshape(-1, 8)[:, ::-1].ravel()
        scores *= 1 + 0.01 * np.sign(np.linalg.det(mappings))
        results.append((scores.max(), candidate, mappings[scores.argmax()]))
    score, lens, axes = max(results, key=lambda result: result[0])
    return Camera(angles, half_size, lens, clock.offset_s, axes, clock.drift), score


def _refine_camera(
    initial: Camera, tracks: _Tracks, fit_lens: bool, fit_readout: bool
) -> Calibration:
    mean_time_s = float(tracks.times_s.mean())

    def build_camera(parameters: np.ndarray) -> Camera:
        delay_s, drift, log_zoom, distortion, x_s, y_s, ois, *tilt = parameters.tolist()
        lens = Lens.from_straightness(initial.lens.focal_xy[0] * np.exp(log_zoom), 1 - distortion)
        return replace(
            initial,
            offset_s=initial.offset_s + delay_s - (drift - initial.drift) * mean_time_s,
            drift=drift,
            lens=lens if fit_lens else initial.lens,
            readout_xy_s=(x_s, y_s) if fit_readout else initial.readout_xy_s,
            ois_gain=1 + ois,
            axes=rotate_vectors(initial.axes.T, np.array(tilt)).T,
        )

    def compute_acceleration_errors(parameters: np.ndarray, tracks: _Tracks) -> np.ndarray:
        return np.add(*tracks.compute_errors(build_camera(parameters)))

    def compute_velocity_errors(bias: np.ndarray, tracks: _Tracks) -> np.ndarray:
        return tracks.compute_errors(replace(camera, bias=tuple(bias)))[1]

    # In the order that `build_camera` reads them.
    parameters = np.array([0, initial.drift, 0, 0.4, 0, 0, 0, 0, 0, 0])
    prior_std = np.array([0.1, 2e-3, 1, 0.4, 0.03, 0.03, 0.3, 0.03, 0.03, 0.03])
    for iteration in range(_RESAMPLING_COUNT):
        if iteration == _RESAMPLING_COUNT - 2:
            # A sensor is read out along one axis only.
            unused_index = 4 + np.abs(parameters[4:6]).argmin()
            parameters[unused_index], prior_std[unused_index] = 0, 1e-9
        sample = tracks.sample_points(_find_background(tracks, build_camera(parameters))[0])
        for _ in range(_UPDATES_PER_SAMPLING):
            parameters = _update_parameters(
                compute_acceleration_errors, parameters, prior_std, sample
            )
            parameters[2:4] = np.clip(parameters[2:4], (-2, 0), (2, 1))

    camera = build_camera(parameters)
    weights, explained_fraction = _find_background(tracks, camera)
    sample, bias = tracks.sample_points(weights), np.zeros(3)
    for _ in range(_RESAMPLING_COUNT):
        bias = _update_parameters(
            compute_velocity_errors, bias, np.full(3, _BIAS_PRIOR_STD), sample
        )
    return Calibration(replace(camera, bias=tuple(bias.tolist())), explained_fraction)


def _find_background(tracks: _Tracks, camera: Camera) -> tuple[np.ndarray, float]:
    """Returns each point's weight as background, and the background's explained fraction."""
    has_samples = camera.has_samples(tracks.times_s[..., 0], tracks.times_s[..., 2])
    residual, energy, weight = (
        uniform_filter1d(has_samples * values, _AGREEMENT_FRAMES, axis=0).clip(1e-30)
        for values in (
            tracks.compute_energy(np.add(*tracks.compute_errors(camera))),
            tracks.compute_energy(tracks.acceleration_xy),
            tracks.weight_xy.sum(axis=-1),
        )
    )
    attenuation = 1 + weight * _MIN_INFORMATIVE_SHAKE**2 / energy
    information, ratio = has_samples * tracks.confidence / attenuation + 1e-30, residual / energy
    scale = np.quantile(ratio, _BACKGROUND_QUANTILE, weights=information, method="inverted_cdf")
    return information / (1 + (ratio / (8 * scale)) ** 2) ** 2, max(1 - float(scale), 0.0)


def _update_parameters(
    compute_errors: Callable[[np.ndarray, _Tracks], np.ndarray],
    parameters: np.ndarray,
    prior_std: np.ndarray,
    tracks: _Tracks,
) -> np.ndarray:
    """Takes a Gauss-Newton step on a Cauchy loss, with a zero-mean prior of `prior_std`."""
    errors = compute_errors(parameters, tracks)
    derivatives = [
        (compute_errors(parameters + delta, tracks) - errors) * 1e3
        for delta in np.diag(prior_std) / 1e3
    ]
    axis_weights = tracks.weight_xy / tracks.weight_xy.sum(axis=-1, keepdims=True).clip(1e-30)
    squared = (axis_weights * errors**2).sum(axis=-1, keepdims=True)
    weights = axis_weights / (squared + 2 * np.median(squared) + 1e-12)
    weights *= 4 * _EFFECTIVE_SAMPLE_COUNT / _SAMPLE_COUNT
    jacobian = np.reshape(derivatives, (len(parameters), -1))
    weighted = jacobian * weights.ravel()
    gradient = weighted @ errors.ravel() + parameters / prior_std
    hessian = weighted @ jacobian.T + np.eye(len(parameters))
    return parameters - prior_std * np.linalg.solve(hessian, gradient)
