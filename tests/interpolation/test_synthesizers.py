"""Video planes through the executor, with the shipped weights."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache
from itertools import count, islice, pairwise

import cv2
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.interpolation.steps import estimate_frame_cost
from jaxcam.interpolation.synthesizers import SynthesisRequest, create_synthesizer
from jaxcam.io.video.clip import Frame, VideoFormat
from jaxcam.runtime.executor import Executor, use_executor
from tests.interpolation.scenes import compute_gain_db, render_pan, render_scene

pytestmark = pytest.mark.unoptimized

VIDEO = VideoFormat(30, 28, "yuv420p10le", Fraction(1), Fraction(1))
MODEL = jaxcam.load("interpolation")


def crop_scene(t, video, render=render_scene):
    return render(t)[4:, 12:][: video.height, : video.width]


@cache
def render_planes(t, render=render_scene):
    yuv = cv2.cvtColor(crop_scene(t, VIDEO, render), cv2.COLOR_RGB2YUV)
    y, u, v = cv2.split(4 * yuv.astype(np.uint16))
    return y, *(cv2.resize(x, None, None, 0.5, 0.5, cv2.INTER_AREA) for x in (u, v))


def generate_requests(scene_times, times=(0.5,)):
    frames = (Frame(render_planes(t), pts, 1) for pts, t in enumerate(scene_times))
    return (SynthesisRequest(pair[0].pts, pair, times) for pair in pairwise(frames))


def create_executor(batch_size, device_count=1):
    frame_cost = estimate_frame_cost(MODEL.config, "fast", 32, 32)
    return Executor(jax.devices()[:device_count], pixel_budget=batch_size * frame_cost)


def stream_frames(executor, requests, times_per_pair=1, video=VIDEO):
    with use_executor(executor):
        synthesizer = create_synthesizer(video, MODEL, "fast", "float32", times_per_pair)
    return ((context, list(frames)) for context, frames in synthesizer.synthesize_frames(requests))


def assert_streams_close(actual, expected):
    """Allows one 10-bit level, for rounding."""
    actual, expected = list(actual), list(expected)
    assert [(i, len(frames)) for i, frames in actual] == [(i, len(x)) for i, x in expected]
    for actual_plane, plane in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(np.int32(actual_plane), plane, atol=1)


def test_ten_bit_planes_outperform_linear_blend_at_full_depth():
    [(_, [planes])] = stream_frames(create_executor(1), generate_requests([0, 1]))
    for plane, target, a, b in zip(planes, *map(render_planes, (0.5, 0, 1)), strict=True):
        assert (plane.shape, plane.dtype) == (target.shape, np.uint16)
        assert (plane % 4 != 0).mean() > 0.2
        assert compute_gain_db(plane, target, (a + b) // 2) > 4


def test_frames_and_flows_are_reused_across_requests():
    a, b, c, d, e = (Frame(render_planes(index / 2), index, 1) for index in range(5))
    requests = [
        SynthesisRequest(0, (a, b), [0.25, 0.5]),
        SynthesisRequest(1, (a, b), [1.5]),
        SynthesisRequest(2, None, []),
        SynthesisRequest(3, (b, c), []),
        SynthesisRequest(4, (c, d), [0.5]),
        SynthesisRequest(5, (d, e), [0.5]),
    ]
    executor = create_executor(1)
    actual = list(stream_frames(executor, requests))
    assert [len(frames) for _, frames in actual] == [2, 1, 0, 0, 1, 1]
    # Five frames, three pairs, four requests with times, and five times.
    assert executor.counts["dispatches"] == 5 + 3 + 4 + 5
    assert_streams_close(actual, (next(stream_frames(executor, [x])) for x in requests))


def test_outer_flows_come_from_adjacent_requests_and_are_computed_once():
    """The camera reverses, and the frames' times are not evenly spaced."""
    times = -0.5, 0, 1, 2, 3
    frames = [
        Frame(render_planes(3 * t * (t - 1), render_pan), pts, 1) for pts, t in enumerate(times)
    ]
    first, middle, last, unused = pairwise(frames)
    requests = [
        SynthesisRequest(0, first, [], None, 3),
        SynthesisRequest(1, middle, [0.5], -0.5, 2),
        SynthesisRequest(2, last, [], -1, 2),
        SynthesisRequest(3, unused, [], -1, None),
    ]
    executor = create_executor(1)
    [curved] = dict(stream_frames(executor, requests))[1]
    # Four frames, three pairs, one analysis and one time.
    assert executor.counts["dispatches"] == 4 + 3 + 1 + 1
    [(_, [linear])] = stream_frames(executor, requests[1:2])
    assert compute_gain_db(curved[0], render_planes(-0.75, render_pan)[0], linear[0]) > 4


def test_dispatch_and_host_read_counts_for_64_frames(monkeypatch):
    executor, uploads = create_executor(4), []
    upload_arrays = executor.upload_arrays
    monkeypatch.setattr(executor, "upload_arrays", lambda x: uploads.append(x) or upload_arrays(x))
    assert len(list(stream_frames(executor, generate_requests([0, 1] * 32)))) == 63
    assert len(uploads) == 64
    assert executor.counts == {"dispatches": 4 * 64 // 4, "host_reads": 63}


def test_lookahead_is_bounded():
    indices = count()
    requests = generate_requests(index % 2 for index in indices)
    assert len(list(islice(stream_frames(create_executor(1), requests), 20))) == 20
    assert next(indices) <= 29


def test_interleaved_clips_in_batches_match_single_frames():
    executor, clips = create_executor(4), [np.arange(6) * speed for speed in (0.25, 0.5, 0.75)]
    streams = [stream_frames(executor, generate_requests(clip)) for clip in clips]
    with ThreadPoolExecutor(len(clips)) as pool:
        results = list(pool.map(list, streams))
    for actual, clip in zip(results, clips, strict=True):
        assert_streams_close(actual, stream_frames(create_executor(1), generate_requests(clip)))


@pytest.mark.slow
def test_four_devices_with_vmapped_times_match_one_device():
    requests = list(generate_requests(np.arange(7) / 2, times=(0.25, 0.5, 0.75)))
    actual = stream_frames(create_executor(2, device_count=4), requests, times_per_pair=2)
    assert_streams_close(actual, stream_frames(create_executor(1), requests))


@pytest.mark.slow
def test_rgb_video_planes_match_the_array_function():
    video = VideoFormat(32, 32, "gbrp", Fraction(1), Fraction(1))
    a, b = crop_scene(0, video), crop_scene(1, video)
    pair = tuple(Frame(tuple(cv2.split(x[..., [1, 2, 0]])), i, 1) for i, x in enumerate((a, b)))
    actual = stream_frames(create_executor(1), [SynthesisRequest(0, pair, [0.5])], video=video)
    expected = cv2.split(jaxcam.interpolate(a, b, quality="fast")[..., [1, 2, 0]])
    assert_streams_close(actual, [(0, [expected])])
