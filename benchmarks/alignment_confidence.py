"""Fits the aligner's confidence, or scores its calibration, on pairs rendered from photographs.

`fit` prints the `COEFFICIENTS` of `jaxcam/homography/confidence.py`. Score on other photographs.
"""

import argparse
import pprint
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

import jaxcam
from benchmarks.alignment_pairs import SHAPE_HW, Pair, render_pair
from jaxcam.homography import features
from jaxcam.homography.cells import build_templates
from jaxcam.homography.confidence import (
    COEFFICIENTS,
    Coefficients,
    compute_confidence,
    get_tolerance_px,
)
from jaxcam.homography.evidence import Evidence
from jaxcam.homography.greyscale import Grey, convert_to_grey
from jaxcam.homography.metrics import compute_transfer_error
from jaxcam.homography.pyramid import build_pyramid
from jaxcam.homography.refinement import Initialization, Refinement, refine_homography
from jaxcam.homography.result import MIN_CONFIDENCE, Matrix
from jaxcam.io.images import is_image, read_channels
from jaxcam.io.markdown import format_table
from jaxcam.io.video.planes import convert_to_rgb
from jaxcam.io.video.reader import open_clip

_RIGHT_PX, _WRONG_PX = 1, 3
_CONFIDENCE_BINS = 0, 0.1, 0.5, 0.8, 0.95, 1.001
_WEIGHT_DECAY = 0.05
# Accepting an unrelated image does more harm than accepting an error of a few pixels.
_UNRELATED_WEIGHT = 4
_FIRST_SCORED_INDEX = 10**6


class Sample(NamedTuple):
    kind: str
    error_px: float
    """Infinite for unrelated images."""
    evidence: Evidence


class Outcome(NamedTuple):
    kind: str
    error_px: float
    confidence: float
    sift_error_px: float


def read_photos(directories: Iterable[Path]) -> list[Grey]:
    """Returns each image, and the first frame of each video."""

    def read_photo(path: Path) -> np.ndarray:
        if is_image(path):
            return read_channels(path)
        clip = open_clip(path)
        with closing(clip.read_frames()) as frames:
            return convert_to_rgb(next(frames).planes, clip.format)

    paths = (path for directory in directories for path in sorted(directory.iterdir()))
    return [convert_to_grey(read_photo(path)) for path in paths]


def measure_error(matrix: Matrix | None, pair: Pair) -> float:
    if matrix is None or pair.b_from_a is None:
        return np.inf
    return compute_transfer_error(matrix, pair.b_from_a, SHAPE_HW, SHAPE_HW)


def collect_samples(photos: Sequence[Grey], indices: Iterable[int]) -> Iterator[Sample]:
    """Refines from starts that depend on neither the confidence nor the network's weights."""
    create_pyramid = jax.jit(build_pyramid)
    create_templates = jax.jit(partial(build_templates, shape_hw=SHAPE_HW))
    refine = jax.jit(partial(refine_homography, shape_hw=SHAPE_HW))
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * SHAPE_HW[::-1]
    identity = np.eye(3, dtype=np.float32)

    def refine_from(start: Matrix, templates: tuple, b: Grey) -> Refinement:
        source = (features.build_square_from_pixels(SHAPE_HW) @ start).astype(np.float32)
        pyramid = create_pyramid(features.warp_to_reference(b, start, SHAPE_HW))
        initial = Initialization(identity, np.ones((1, 1), np.float32), source)
        result = jax.device_get(refine(templates, pyramid, initial))
        return result._replace(matrix=start @ result.matrix)

    for index in indices:
        kind, pair = render_pair(photos, index)
        templates = create_templates(create_pyramid(pair.a))
        results = [refine_from(np.eye(3), templates, pair.b)]
        starts: list[Matrix | None] = [
            np.asarray(results[0].matrix @ results[0].build_secondary_translation())
        ]
        starts *= results[0].has_secondary_motion()
        if not measure_error(np.asarray(results[0].matrix), pair) < _RIGHT_PX:
            starts.append(features.match_images(pair.a, pair.b))
            if pair.b_from_a is not None:
                moved = np.random.default_rng(index).normal(corners, 4)
                starts.append(pair.b_from_a @ cv2.findHomography(corners, moved)[0])
        results += [refine_from(start, templates, pair.b) for start in starts if start is not None]
        for result in results:
            if np.isfinite(np.array(result.evidence)).all():
                yield Sample(kind, measure_error(np.asarray(result.matrix), pair), result.evidence)


def fit_coefficients(samples: Sequence[Sample], layout: Coefficients) -> Coefficients:
    """Maximizes the likelihood over the terms of `layout`, with standardized evidence."""
    evidence = Evidence(*np.transpose([sample.evidence for sample in samples]))
    evidence = evidence._replace(motion=0 * evidence.motion)
    is_accurate = np.array([sample.error_px < get_tolerance_px(SHAPE_HW) for sample in samples])
    weights = np.where([np.isinf(sample.error_px) for sample in samples], _UNRELATED_WEIGHT, 1)
    initial, unravel = ravel_pytree(jax.tree.map(lambda _: 0.0, layout))

    def build_coefficients(standardized: jax.Array) -> Coefficients:
        coefficients = unravel(standardized)
        for terms in coefficients.values():
            for name, values in evidence._asdict().items():
                if name in terms:
                    terms[name] /= values.std()
                    terms["bias"] -= terms[name] * values.mean()
        return coefficients

    @jax.jit
    @jax.value_and_grad
    def compute_loss(standardized: jax.Array) -> jax.Array:
        confidence = compute_confidence(evidence, build_coefficients(standardized))
        likelihood = jnp.where(is_accurate, confidence, 1 - confidence)
        return _WEIGHT_DECAY * (standardized**2).sum() - weights @ jnp.log(likelihood + 1e-4)

    solution = minimize(lambda x: jax.device_get(compute_loss(x)), initial, jac=True).x
    return jax.tree.map(lambda x: round(float(x), 2), build_coefficients(jnp.asarray(solution)))


def collect_outcomes(photos: Sequence[Grey], indices: Iterable[int]) -> Iterator[Outcome]:
    for index in indices:
        kind, pair = render_pair(photos, index)
        result = jaxcam.estimate_homography(pair.a, pair.b)
        error_px = sift_error_px = measure_error(result.matrix, pair)
        # SIFT matters only where the aligner failed.
        if pair.b_from_a is not None and not error_px < _RIGHT_PX:
            sift_error_px = measure_error(features.match_images(pair.a, pair.b), pair)
        yield Outcome(kind, error_px, float(result.confidence), sift_error_px)


def format_outcomes(outcomes: Sequence[Outcome]) -> str:
    kinds, errors, confidences, sift_errors = map(np.array, zip(*outcomes, strict=True))
    is_trusted = confidences >= MIN_CONFIDENCE
    groups = {str(kind): kinds == kind for kind in dict.fromkeys(kinds)} | {"all": kinds != ""}
    rows = [
        [
            name,
            *(
                f"{is_trusted[group & subset].sum()} of {(group & subset).sum()}"
                for subset in (errors < _RIGHT_PX, errors > _WRONG_PX)
            ),
            str((group & (sift_errors < _RIGHT_PX) & (errors > get_tolerance_px(SHAPE_HW))).sum()),
        ]
        for name, group in groups.items()
    ]
    header = ["Pairs", f"Trusted, within {_RIGHT_PX} px", f"Trusted, over {_WRONG_PX} px"]
    is_accurate, bin_rows = errors < get_tolerance_px(SHAPE_HW), []
    for low, high in pairwise(_CONFIDENCE_BINS):
        if (group := (confidences >= low) & (confidences < high)).any():
            means = (f"{values[group].mean():.2f}" for values in (confidences, is_accurate))
            bin_rows.append([f"{low:g} to {min(high, 1):g}", str(group.sum()), *means])
    return "\n\n".join(
        [
            format_table([*header, "Only SIFT is right"], rows),
            format_table(["Confidence", "Pairs", "Its mean", "Fraction accurate"], bin_rows),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("fit", "score"))
    parser.add_argument("directories", nargs="+", type=Path, help="of images or videos")
    parser.add_argument("--pairs", type=int, default=1040)
    options = parser.parse_args()
    photos = read_photos(options.directories)
    if options.action == "fit":
        samples = list(collect_samples(photos, range(options.pairs)))
        pprint.pp(fit_coefficients(samples, COEFFICIENTS))
    else:
        indices = range(_FIRST_SCORED_INDEX, _FIRST_SCORED_INDEX + options.pairs)
        print(format_outcomes(list(collect_outcomes(photos, indices))))


if __name__ == "__main__":
    main()
