"""Streams image pairs through the device steps, and retries the pairs with a low confidence.

    convert -> encode -> predict -> refine -> retries: identity, secondary shift, SIFT matches

Each reference is prepared once. A retry is one more item in the refinement's queue, so only the
pairs that need it are batched for it. SIFT runs in host threads while later pairs go on.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from jaxcam.config import check_network_dtype
from jaxcam.errors import JaxcamError
from jaxcam.geometry.homographies import build_resize_matrix
from jaxcam.homography import steps
from jaxcam.homography.confidence import compute_unrefined_confidence
from jaxcam.homography.config import Stages
from jaxcam.homography.features import (
    FeatureCache,
    build_square_from_pixels,
    generate_candidates,
    warp_to_reference,
)
from jaxcam.homography.greyscale import Grey, convert_to_grey
from jaxcam.homography.host_threads import map_images
from jaxcam.homography.pyramid import MIN_IMAGE_SIDE
from jaxcam.homography.refinement import Initialization, Refinement
from jaxcam.homography.result import MIN_CONFIDENCE, Alignment, Matrix
from jaxcam.homography.working_size import (
    Image,
    build_conversion_item,
    get_pool_factor,
    get_working_shape,
)
from jaxcam.registry import Model, resolve_model
from jaxcam.runtime.cancellation import check_cancelled
from jaxcam.runtime.executor import get_executor
from jaxcam.runtime.programs import Tree

# A pair is retried from each of these starts below its confidence.
_IDENTITY_RETRY_CONFIDENCE = 0.75
_SECONDARY_RETRY_CONFIDENCE = 0.95
_FEATURE_RETRY_CONFIDENCE = 0.75
_MIN_SCORE_GAIN = 0.01
# What a pixel of the refinement and of the network counts against the executor's pixel budget.
_REFINEMENT_COST, _NETWORK_COST = 4, 32


class _Reference(NamedTuple):
    features: Tree
    templates: Tree
    sift: FeatureCache


class _Pair(NamedTuple):
    context: Any
    reference: _Reference
    image: Image
    pyramid: Tree


class _Result(NamedTuple):
    pair: _Pair
    best: Tree
    """A `Refinement` on the host. It maps between two images of the working size."""
    image_from_working: Matrix
    """Maps the second of those, which is a resized or warped copy, to `pair.image`."""
    method: str
    attention: np.ndarray


def estimate_pairs[Context](
    pairs: Iterable[tuple[Context, Image, Image]],
    *,
    weights: str | Path | Model | None = None,
    stages: Stages = "both",
    dtype: str = "float32",
    is_single_pair: bool = False,
) -> Generator[tuple[Context, Alignment]]:
    """Yields the alignment of each `(context, reference, image)` in order, with a coarse mask.

    All references have one size. Consecutive pairs whose reference is the same object share its
    preparation. `is_single_pair` compiles for a batch of one, which other threads cannot join.
    The other options are those of `estimate_homography`.
    """
    if stages not in get_args(Stages):
        raise JaxcamError(f"stages must be one of {', '.join(get_args(Stages))}, got {stages!r}")
    check_network_dtype(dtype)
    model, pairs = resolve_model("homography", weights), map(_check_pair, pairs)
    if first_pair := next(pairs, None):
        estimator = _Estimator(model, first_pair[1], stages, dtype, is_single_pair)
        yield from estimator.estimate_pairs(chain([first_pair], pairs))


class _Estimator:
    """The steps, bound for references of the size of `reference`."""

    def __init__(
        self, model: Model, reference: Image, stages: Stages, dtype: str, is_single_pair: bool
    ) -> None:
        self._stages, self._executor = stages, get_executor(reference)
        self._reference_hw, network_hw = reference.shape[:2], model.config.shape_hw
        self._working_hw = shape_hw = get_working_shape(self._reference_hw)
        self._working_from_network = build_resize_matrix(network_hw, shape_hw)
        identity, ones = np.eye(3, dtype=np.float32), np.ones(network_hw, np.float32)
        self._identity = Initialization(identity[None], ones[None], steps.UNWARPED_SOURCE)

        pixel_count = max(
            math.prod(self._reference_hw),
            _REFINEMENT_COST * math.prod(shape_hw),
            _NETWORK_COST * math.prod(network_hw),
        )
        bind_step = partial(
            self._executor.bind_step,
            batch_size=self._executor.compute_batch_size(pixel_count),
            max_item_count=1 if is_single_pair else None,
        )
        self._convert = bind_step(
            steps.convert_frames, network_hw=network_hw, rgb_weights=model.config.rgb_weights
        )
        self._encode = bind_step(
            steps.encode_frames, model.params, config=model.config, dtype=dtype
        )
        self._prepare = bind_step(steps.prepare_reference, shape_hw=shape_hw)
        self._predict = bind_step(steps.predict_alignment, model.params, config=model.config)
        self._refine = bind_step(steps.refine_alignment, shape_hw=shape_hw)
        self._precompile_steps(reference)

    def estimate_pairs(self, inputs: Iterable[tuple]) -> Generator[tuple[Any, Alignment]]:
        pairs = self._refine_pairs(self._predict_pairs(self._prepare_references(inputs)))
        if self._stages != "both":
            yield from map(self._finalize_pair, pairs)
            return
        with (
            closing(self._retry_pairs(pairs, self._build_identity_start)) as retried,
            closing(self._retry_pairs(retried, self._build_secondary_start)) as retried,
            map_images(self._retry_from_features, retried, self._reference_hw) as results,
        ):
            yield from map(self._finalize_pair, results)

    def _precompile_steps(self, reference: Image) -> None:
        converted = self._convert.precompile(*build_conversion_item(reference, self._working_hw))
        if self._stages != "refinement":
            features = self._encode.precompile(converted.thumbnail)
            self._predict.precompile(features, features)
        templates = self._prepare.precompile(converted.pyramid)
        self._refine.precompile(templates, converted.pyramid, self._identity)

    def _encode_images(self, entries: Iterable[tuple[Any, Image | None]]) -> Iterator[tuple]:
        """Yields `((context, pyramid), features)`. An entry without an image passes through."""
        converted = self._convert.map_items(
            (context, None if image is None else build_conversion_item(image, self._working_hw))
            for context, image in entries
        )
        uses_network = self._stages != "refinement"
        return self._encode.map_items(
            ((context, x and x.pyramid), (x.thumbnail,) if x and uses_network else None)
            for context, x in converted
        )

    def _prepare_references(self, inputs: Iterable[tuple]) -> Iterator[tuple]:
        """Replaces the reference image in each of `inputs` by a `_Reference`."""

        def skip_repeats() -> Iterator[tuple[tuple, Image | None]]:
            previous = None
            for entry in inputs:
                yield entry, None if entry[1] is previous else entry[1]
                previous = entry[1]

        prepared = self._prepare.map_items(
            ((entry, features), pyramid and (pyramid,))
            for (entry, pyramid), features in self._encode_images(skip_repeats())
        )
        reference = None
        for ((context, reference_image, image), features), templates in prepared:
            if templates:
                sift = FeatureCache(partial(self._read_grey, reference_image))
                reference = _Reference(features, templates, sift)
            yield context, reference, image

    def _predict_pairs(self, inputs: Iterable[tuple]) -> Iterator[tuple[_Pair, Tree]]:
        encoded = self._encode_images((entry, entry[2]) for entry in inputs)
        return self._predict.map_items(
            (_Pair(context, reference, image, pyramid), features and (reference.features, features))
            for ((context, reference, image), pyramid), features in encoded
        )

    def _refine_pairs(self, predictions: Iterable[tuple[_Pair, Tree]]) -> Iterator[_Result]:
        def build_entry(pair: _Pair, prediction: Tree) -> tuple:
            initial = self._identity
            if prediction:
                initial = initial._replace(matrix=prediction.matrix, mask=prediction.mask)
            return (pair, prediction), (pair.reference.templates, pair.pyramid, initial)

        refined = self._refine.map_items(build_entry(*entry) for entry in predictions)
        results = self._refine.read_results(
            (pair, (prediction, refinement)) for (pair, prediction), refinement in refined
        )
        for pair, arrays in results:
            prediction, best = _get_first_row(arrays)
            if self._stages == "network":
                best = self._discard_refinement(prediction, best)
            attention = prediction.attention if prediction else np.ones((8, 1, 1), np.float32)
            image_from_working = build_resize_matrix(self._working_hw, pair.image.shape)
            yield _Result(pair, best, image_from_working, "network", attention)

    def _discard_refinement(self, prediction: Tree, refined: Tree) -> Tree:
        """Returns the network's result, for which the refinement supplies only the confidence."""
        scale = self._working_from_network
        matrix = scale @ prediction.matrix @ np.linalg.inv(scale)
        confidence = compute_unrefined_confidence(
            matrix, refined.matrix, refined.confidence, self._working_hw
        )
        return refined._replace(matrix=matrix, mask=prediction.mask, confidence=confidence)

    def _build_identity_start(self, best: Refinement) -> Initialization | None:
        """A network that followed a large foreground may start too far from the plane."""
        return None if best.confidence >= _IDENTITY_RETRY_CONFIDENCE else self._identity

    def _build_secondary_start(self, best: Refinement) -> Initialization | None:
        """`best` may follow a foreground, a caption, or the wrong period of a pattern."""
        if not best.has_secondary_motion() or _is_conclusive(best, _SECONDARY_RETRY_CONFIDENCE):
            return None
        scale = self._working_from_network
        matrix = np.linalg.solve(scale, best.matrix @ best.build_secondary_translation() @ scale)
        return self._identity._replace(matrix=matrix[None].astype(np.float32))

    def _retry_pairs(
        self,
        results: Iterable[_Result],
        build_start: Callable[[Refinement], Initialization | None],
    ) -> Generator[_Result]:
        def build_item(result: _Result) -> tuple | None:
            start = build_start(result.best)
            return start and (result.pair.reference.templates, result.pair.pyramid, start)

        retries = self._refine.map_items((result, build_item(result)) for result in results)
        for result, retry in self._refine.read_results(retries):
            if retry and _is_improvement(retry := _get_first_row(retry), result.best):
                result = result._replace(best=retry)
            yield result

    def _retry_from_features(self, result: _Result) -> _Result:
        if _is_conclusive(result.best, _FEATURE_RETRY_CONFIDENCE):
            return result
        reference, image = result.pair.reference, result.pair.image
        sift = FeatureCache(partial(self._read_grey, image))
        for grey_from_reference in generate_candidates(reference.sift, sift):
            check_cancelled()
            grey, reference_hw = sift.image, reference.sift.image.shape
            warped = warp_to_reference(grey, grey_from_reference, reference_hw)
            converted = self._convert(*build_conversion_item(warped[..., None], self._working_hw))
            grey_from_working = grey_from_reference @ build_resize_matrix(
                self._working_hw, reference_hw
            )
            source = build_square_from_pixels(grey.shape) @ grey_from_working
            initial = self._identity._replace(source_from_pixels=source[None].astype(np.float32))
            retry = self._refine(reference.templates, converted.pyramid, initial)
            retry = _get_first_row(self._executor.read_arrays(retry))
            if _is_improvement(retry, result.best):
                matrix = build_resize_matrix(grey.shape, image.shape) @ grey_from_working
                result = result._replace(best=retry, image_from_working=matrix, method="features")
            if result.best.confidence >= MIN_CONFIDENCE:
                break
        return result

    def _read_grey(self, image: Image) -> Grey:
        if isinstance(image, jax.Array):
            image = self._executor.read_arrays(image)
        return convert_to_grey(np.asarray(image), 1 / get_pool_factor(image.shape[:2]))

    def _finalize_pair(self, result: _Result) -> tuple[Any, Alignment]:
        matrix, mask, confidence, *_ = result.best
        working_from_reference = build_resize_matrix(self._reference_hw, self._working_hw)
        matrix = result.image_from_working @ matrix @ working_from_reference
        if not (np.isfinite(matrix).all() and np.isfinite(confidence) and matrix[2, 2] != 0):
            matrix, confidence = np.eye(3), 0
        alignment = Alignment(
            matrix / matrix[2, 2],
            np.nan_to_num(mask),
            np.float32(confidence),  # pyrefly: ignore
            result.method,
            np.array(result.attention),
        )
        return result.pair.context, alignment


def _check_pair[Pair: tuple](pair: Pair) -> Pair:
    for image in pair[1:]:
        if min(image.shape[:2]) < MIN_IMAGE_SIDE:
            raise JaxcamError(
                f"an image's height and width must be at least {MIN_IMAGE_SIDE} pixels, "
                f"got shape {image.shape}"
            )
    return pair


def _is_conclusive(result: Refinement, min_confidence: float) -> bool:
    """A repeated pattern is always retried, because a wrong period can match almost as well."""
    return bool(result.confidence >= min_confidence) and not result.is_repetitive()


def _is_improvement(candidate: Refinement, best: Refinement) -> bool:
    """Prefers a trusted result. Of two planes that both match, the larger is the dominant one."""
    candidate_score, best_score = (
        np.nan_to_num((x.confidence >= MIN_CONFIDENCE) + x.confidence * x.plane_area)
        for x in (candidate, best)
    )
    return bool(candidate_score > best_score + _MIN_SCORE_GAIN)


def _get_first_row(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array[0], tree)
