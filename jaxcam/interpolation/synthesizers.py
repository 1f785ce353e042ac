"""Streams a clip's frame pairs through the device steps on the executor."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, groupby, islice, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.interpolation import steps
from jaxcam.interpolation.bisection import Bisector
from jaxcam.interpolation.config import NetworkDtype, Quality
from jaxcam.interpolation.planes import FrameLayout, PlanarFrames, PlaneGroup
from jaxcam.io.video.clip import Frame, VideoFormat
from jaxcam.io.video.planes import get_bit_depth, get_plane_geometry
from jaxcam.registry import Model
from jaxcam.runtime.buckets import get_bucket_shape, get_plane_shapes, pad_to_shape
from jaxcam.runtime.executor import BatchedStep, get_executor

Planes = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class SynthesisRequest:
    """Pairs consist of consecutive distinct frames, and requests come in order of time."""

    context: Any
    pair: tuple[Frame, Frame] | None
    times: Sequence[float]
    """0 is the first frame of `pair`, and 1 the second. It is empty if `pair` is None."""
    before_t: float | None = None
    """The time of the frame before `pair`, if that frame starts the preceding distinct pair."""
    after_t: float | None = None
    """The time of the frame after `pair`, if that frame ends the next request's pair."""


class _DeviceFrame(NamedTuple):
    planes: PlanarFrames
    encoding: Any


class _DevicePair(NamedTuple):
    a: _DeviceFrame
    b: _DeviceFrame


class _PairFlow(NamedTuple):
    pair: _DevicePair
    pyramid: Any


class _OutputContext(NamedTuple):
    """Accompanies an output item, whose first `frame_count` frames are not padding."""

    request: SynthesisRequest
    frame_count: int


class Synthesizer(ABC):
    """Uploads and encodes each source frame once. Subclasses supply the steps that follow."""

    can_extrapolate: bool
    _encode_step: BatchedStep
    _output_step: BatchedStep

    def __init__(self, video: VideoFormat) -> None:
        self._executor = get_executor()
        self._layout = _get_video_layout(video)
        spacings_xy = [group.spacing_xy for group in self._layout.groups]
        self._bucket_shape = get_bucket_shape(video.height, video.width)
        self._plane_shapes = get_plane_shapes(video.height, video.width, spacings_xy)
        pixel_dtype = np.min_scalar_type(self._layout.white_level)
        padded_shapes = get_plane_shapes(*self._bucket_shape, spacings_xy)
        self._frame_spec: Any = tuple(
            jax.ShapeDtypeStruct((1, len(group.channels), *shape), pixel_dtype)
            for group, shape in zip(self._layout.groups, padded_shapes, strict=True)
        )

    def synthesize_frames(
        self, requests: Iterable[SynthesisRequest]
    ) -> Iterator[tuple[Any, Iterator[Planes]]]:
        """Yields each request's context and frames. As in `groupby`, read those before the next."""
        items = self._generate_output_items(self._encode_pairs(requests))
        results = self._output_step.read_results(self._output_step.map_items(items))
        for request, entries in groupby(results, lambda entry: entry[0].request):
            yield request.context, self._split_frames(entries)

    @abstractmethod
    def _generate_output_items(
        self, pairs: Iterable[tuple[SynthesisRequest, _DevicePair | None]]
    ) -> Iterator[tuple[_OutputContext, tuple | None]]:
        """Yields the items of `_output_step`, and at least one entry for each request."""

    def _select_pairs(
        self, requests: Iterable[SynthesisRequest]
    ) -> Iterator[tuple[SynthesisRequest, bool]]:
        """Appends whether the device needs each request's pair."""
        return ((request, bool(request.times)) for request in requests)

    def _encode_pairs(
        self, requests: Iterable[SynthesisRequest]
    ) -> Iterator[tuple[SynthesisRequest, _DevicePair | None]]:
        """Consecutive requests for the same frames receive the same `_DevicePair` object."""

        def generate_entries() -> Iterator[tuple[tuple, tuple | None]]:
            last_pts = -np.inf
            for request, is_needed in self._select_pairs(requests):
                pair = request.pair if request.pair and is_needed else ()
                new_frames = [frame for frame in pair if frame.pts > last_pts]
                if not new_frames:
                    yield (request, is_needed, None), None
                for frame in new_frames:
                    planes, last_pts = self._upload_planes(frame.planes), frame.pts
                    # The request travels with the frame that completes its pair.
                    yield (request if frame is new_frames[-1] else None, True, planes), (planes,)

        window, pair = deque(maxlen=2), None
        for context, encoding in self._encode_step.map_items(generate_entries()):
            request, is_needed, planes = context
            if planes is not None:
                window.append(_DeviceFrame(planes, encoding))
                pair = request and _DevicePair(*window)
            if request:
                yield request, pair if is_needed else None

    def _upload_planes(self, planes: Planes) -> PlanarFrames:
        remaining = iter(planes)
        groups = (
            np.stack(
                [pad_to_shape(plane, *spec.shape[2:]) for plane in islice(remaining, spec.shape[1])]
            )
            for spec in self._frame_spec
        )
        return self._executor.upload_arrays(tuple(group[None] for group in groups))

    def _split_frames(self, entries: Iterable[tuple[_OutputContext, Any]]) -> Iterator[Planes]:
        for context, groups in entries:
            for index in range(context.frame_count):
                yield tuple(
                    plane[:height, :width]
                    for group, (height, width) in zip(groups, self._plane_shapes, strict=True)
                    for plane in group.reshape(-1, *group.shape[-3:])[index]
                )


class GuidedSynthesizer(Synthesizer):
    """Encodes each frame, estimates each pair's flow, analyzes it, and interpolates each time."""

    can_extrapolate = True

    def __init__(
        self,
        video: VideoFormat,
        model: Model,
        quality: Quality,
        dtype: NetworkDtype,
        times_per_pair: int,
    ) -> None:
        super().__init__(video)
        executor = self._executor
        cost = steps.estimate_frame_cost(model.config, quality, *self._bucket_shape)
        batch_size = executor.compute_batch_size(cost)
        # A divisor of `times_per_pair` leaves no padding in a typical pair's items.
        self._time_count = max(n for n in range(1, batch_size + 1) if times_per_pair % n == 0)
        static = {
            "config": model.config,
            "dtype": dtype,
            "layout": self._layout,
            "quality": quality,
        }
        self._encode_step = executor.bind_step(
            steps.encode_frames, model.params, batch_size=batch_size, **static
        )
        self._flow_step = executor.bind_step(
            steps.estimate_flows, batch_size=batch_size, quality=quality
        )
        self._analysis_step = executor.bind_step(
            steps.analyze_window, batch_size=batch_size, layout=self._layout, quality=quality
        )
        self._output_step = executor.bind_step(
            steps.interpolate_frames,
            model.params,
            batch_size=executor.compute_batch_size(cost * self._time_count),
            **static,
        )
        frame = _DeviceFrame(self._frame_spec, self._encode_step.precompile(self._frame_spec))
        pyramid = self._flow_step.precompile(frame.encoding, frame.encoding)
        flow = _PairFlow(_DevicePair(frame, frame), pyramid)
        window = _build_window(SynthesisRequest(None, None, ()), None, flow, None)
        analysis = self._analysis_step.precompile(*window)
        self._output_step.precompile(frame, frame, pyramid, analysis, self._pad_times([0]))

    def _select_pairs(
        self, requests: Iterable[SynthesisRequest]
    ) -> Iterator[tuple[SynthesisRequest, bool]]:
        """A pair without output times still supplies its neighbours' outer flow."""
        serves_previous = False
        for request, following in _append_next_item(requests):
            serves_next = following and following.times and following.before_t is not None
            yield request, bool(request.pair and (request.times or serves_previous or serves_next))
            serves_previous = request.times and request.after_t is not None

    def _generate_output_items(
        self, pairs: Iterable[tuple[SynthesisRequest, _DevicePair | None]]
    ) -> Iterator[tuple[_OutputContext, tuple | None]]:
        for request, inputs in self._analyze_windows(self._estimate_flows(pairs)):
            if inputs is None:
                yield _OutputContext(request, 0), None
                continue
            for times in batched(request.times, self._time_count):
                yield _OutputContext(request, len(times)), (*inputs, self._pad_times(times))

    def _estimate_flows(
        self, pairs: Iterable[tuple[SynthesisRequest, _DevicePair | None]]
    ) -> Iterator[tuple[SynthesisRequest, _PairFlow | None]]:
        """Appends the flow pyramid to each pair, and computes it once for repeated pairs."""

        def generate_entries() -> Iterator[tuple[tuple, tuple | None]]:
            previous = None
            for request, pair in pairs:
                if pair is None or pair is previous:
                    yield (request, pair), None
                else:
                    previous = pair
                    yield (request, pair), (pair.a.encoding, pair.b.encoding)

        flow = None
        for (request, pair), pyramid in self._flow_step.map_items(generate_entries()):
            flow = _PairFlow(pair, pyramid) if pyramid else flow
            yield request, pair and flow

    def _analyze_windows(
        self, flows: Iterable[tuple[SynthesisRequest, _PairFlow | None]]
    ) -> Iterator[tuple[SynthesisRequest, tuple | None]]:
        """Yields the output step's arguments, except the times, for each request that has any."""

        def generate_entries() -> Iterator[tuple[tuple, tuple | None]]:
            previous = current = None
            for (request, flow), following in _append_next_item(flows):
                if flow and flow is not current:
                    previous, current = current, flow
                if flow and request.times:
                    window = _build_window(request, previous, flow, following and following[1])
                    yield (request, flow), window
                else:
                    yield (request, None), None

        for (request, flow), analysis in self._analysis_step.map_items(generate_entries()):
            yield request, flow and (*flow.pair, flow.pyramid, analysis)

    def _pad_times(self, times: Sequence[float]) -> np.ndarray:
        return np.array([[*times, *[times[-1]] * (self._time_count - len(times))]], np.float32)


class PaperSynthesizer(Synthesizer):
    """Converts each frame to RGB, bisects each pair, and converts the results back to planes."""

    can_extrapolate = False

    def __init__(self, video: VideoFormat, model: Model, dtype: NetworkDtype) -> None:
        if model.config.extrapolates:
            raise JaxcamError("these weights only extrapolate")
        super().__init__(video)
        bind_step, frame = self._executor.bind_step, self._frame_spec
        # A pair's passes depend on each other, so one clip cannot fill a batch.
        self._encode_step = bind_step(steps.unpack_rgb, layout=self._layout)
        self._predict_step = bind_step(
            steps.predict_frames, model.params, config=model.config, dtype=dtype
        )
        self._output_step = bind_step(steps.pack_rgb, layout=self._layout)
        rgb = self._encode_step.precompile(frame)
        self._predict_step.precompile(rgb, rgb)
        self._output_step.precompile(rgb, frame, frame, np.float32([0]))

    def _generate_output_items(
        self, pairs: Iterable[tuple[SynthesisRequest, _DevicePair | None]]
    ) -> Iterator[tuple[_OutputContext, tuple | None]]:
        for request, pair in pairs:
            if pair is None:
                yield _OutputContext(request, 0), None
                continue
            bisector = Bisector(self._predict_step, pair.a.encoding, pair.b.encoding)
            for t in request.times:
                item = bisector.compute_frame(t), pair.a.planes, pair.b.planes, np.float32([t])
                yield _OutputContext(request, 1), item


def create_synthesizer(
    video: VideoFormat, model: Model, quality: Quality, dtype: NetworkDtype, times_per_pair: int
) -> Synthesizer:
    """Starts compiling. `times_per_pair` is the typical length of a request's `times`."""
    if model.config.kind != "guided":
        return PaperSynthesizer(video, model, dtype)
    return GuidedSynthesizer(video, model, quality, dtype, times_per_pair)


def _append_next_item[Item](items: Iterable[Item]) -> Iterator[tuple[Item, Item | None]]:
    return pairwise(chain(items, [None]))  # pyrefly: ignore


def _build_window(
    request: SynthesisRequest,
    previous: _PairFlow | None,
    flow: _PairFlow,
    following: _PairFlow | None,
) -> tuple:
    """Returns an item of `steps.analyze_window`, with `flow` as the padding for a missing side."""
    (a, b), gaps = flow.pair, np.zeros((1, 2), np.float32)
    if request.before_t is not None and previous and previous.pair.b is a:
        gaps[0, 0] = -request.before_t
    else:
        previous = flow
    if request.after_t is not None and following and following.pair.a is b:
        gaps[0, 1] = request.after_t - 1
    else:
        following = flow
    frames = previous.pair.a.planes, a.planes, b.planes, following.pair.b.planes
    return frames, (previous.pyramid, flow.pyramid, following.pyramid), gaps


def _get_video_layout(video: VideoFormat) -> FrameLayout:
    names = "gbra" if video.pixel_format.startswith("gbr") else "yuva"
    planes = zip(names, get_plane_geometry(video), strict=False)
    groups = tuple(
        PlaneGroup("".join(name for name, _ in members), spacing_xy)
        for spacing_xy, members in groupby(planes, lambda plane: plane[1][0])
    )
    return FrameLayout(groups, 2 ** get_bit_depth(video.pixel_format) - 1)
