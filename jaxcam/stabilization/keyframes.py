"""Registers frames against keyframes, so that a tripod view does not drift by the flow's errors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jaxcam.runtime.executor import Executor
from jaxcam.stabilization import steps
from jaxcam.stabilization.analysis import KeyframeMatch, MotionAnalyzer, MotionChunk, PairMotion

_STRIDE_FRAMES = 4
_MIN_SUPPORT = 0.004
# A match needs this fraction of the support that the frame has with its successor.
_MIN_RELATIVE_SUPPORT = 0.15
# An unmatched keyframe is kept this long, for its view to return after an occlusion or a fade.
_TIMEOUT_S = 20.0
_MAX_KEYFRAMES = 3


@dataclass(eq=False)
class _Keyframe:
    time_s: float
    thumbnail: jax.Array
    matched_s: float


class KeyframeMatcher:
    """For one clip. It prefers the oldest keyframe, and adds one when none matches."""

    def __init__(self, executor: Executor, analyzer: MotionAnalyzer) -> None:
        self._executor, self._analyzer = executor, analyzer
        self._fit = executor.bind_step(steps.fit_keyframe_motion)
        self._keyframes: list[_Keyframe] = []

    def match_chunks(self, chunks: Iterable[MotionChunk]) -> Iterator[MotionChunk]:
        """Yields `chunks`, with a `keyframe_match` in every few pairs that have support."""
        for chunk in chunks:
            pairs = list(chunk.pairs)
            for index in range(0, len(pairs), _STRIDE_FRAMES):
                if pairs[index].velocity_support >= _MIN_SUPPORT:
                    match = self._match_frame(pairs[index], chunk.cells, index)
                    pairs[index] = pairs[index]._replace(keyframe_match=match)
            yield chunk._replace(pairs=pairs)

    def _match_frame(self, pair: PairMotion, cells: jax.Array, index: int) -> KeyframeMatch:
        assert pair.thumbnails is not None
        grid, thumbnail = self._analyzer.grid, pair.thumbnails[0]
        field = pair.velocity if pair.gyro_fields is None else pair.velocity + pair.gyro_fields[0]
        background_xy = grid.evaluate_field(field[None]).astype(np.float32)
        min_support = max(_MIN_SUPPORT, _MIN_RELATIVE_SUPPORT * pair.velocity_support)
        self._keyframes = [k for k in self._keyframes if pair.time_s - k.matched_s < _TIMEOUT_S]
        for keyframe in self._keyframes:
            flow = self._analyzer.flow_step(thumbnail, keyframe.thumbnail, None)
            result = self._fit(flow, cells, np.array([index], np.int32), background_xy)
            (coefficients,), (support,) = self._executor.read_arrays(result)
            if support >= min_support:
                keyframe.matched_s = pair.time_s
                return KeyframeMatch(keyframe.time_s, coefficients * grid.pixel_size_xy)
        self._keyframes[_MAX_KEYFRAMES - 1 :] = []
        self._keyframes.append(_Keyframe(pair.time_s, thumbnail, pair.time_s))
        return KeyframeMatch(pair.time_s, np.zeros_like(field))
