from fractions import Fraction
from itertools import pairwise

import pytest

from jaxcam import JaxcamError
from jaxcam.interpolation.timeline import Timeline, parse_frame_rate, parse_retiming
from jaxcam.io.video.clip import Frame, VideoFormat

FILM_RATE = Fraction(24000, 1001)


def create_timeline(rate, tick_s, factor=None, fps=None, slow=None):
    return Timeline(VideoFormat(64, 36, "yuv420p", tick_s, rate), parse_retiming(factor, fps, slow))


def list_output_times(timeline, timestamps):
    """The last timestamp is the clip's end."""
    frames = [Frame((), a, b - a) for a, b in pairwise(timestamps)]
    origin, time_range = timestamps[0], (Fraction(timestamps[0]), Fraction(timestamps[-1]))
    return [
        (time, frame)
        for frame in frames
        for time in timeline.generate_times(origin, frame, time_range)
    ]


@pytest.mark.parametrize(
    ("fps", "rate"),
    [
        (60, 60),
        ("59.94", Fraction(60000, 1001)),
        ("60000/1001", Fraction(60000, 1001)),
        (Fraction(25, 2), 12.5),
        (23.976, FILM_RATE),
        (23.98, FILM_RATE),
        (0.5, 0.5),
    ],
)
def test_frame_rates_are_parsed_exactly(fps, rate):
    assert parse_frame_rate(fps) == rate


@pytest.mark.parametrize(
    "options",
    [
        *({"factor": value} for value in (0, -2, 0.5, 1e9, float("nan"), float("inf"))),
        *({"fps": value} for value in (0, 1e9, "nan", "1/0", "fast", "", "1e999999999", "1/2/3")),
        *({"slow": value} for value in (0, 1e9, float("nan"))),
        {"factor": 2, "fps": 60},
        {"factor": 50},
    ],
)
def test_invalid_retiming_raises(options):
    with pytest.raises(JaxcamError):
        create_timeline(Fraction(30), Fraction(1, 30), **options)


def test_integer_factor_subdivides_variable_durations():
    timeline = create_timeline(Fraction(10), Fraction(1, 100), factor=3)
    times = [
        timeline.to_output_pts(7, time) for time, _ in list_output_times(timeline, [7, 17, 22, 42])
    ]
    assert (timeline.format.rate, timeline.format.tick_s) == (30, Fraction(1, 300))
    assert times == [21, 31, 41, 51, 56, 61, 66, 86, 106]


def test_film_rate_to_60_fps_has_exact_timestamps():
    timeline = create_timeline(FILM_RATE, Fraction(1, 24000), fps=60)
    outputs = list_output_times(timeline, range(0, 1001 * 2401, 1001))
    times_s = [timeline.to_output_pts(0, time) * timeline.format.tick_s for time, _ in outputs]
    assert times_s == [Fraction(index, 60) for index in range(6006)]


def test_millisecond_timestamps_match_the_output_grid():
    timeline = create_timeline(Fraction(30), Fraction(1, 10000), fps=60)
    outputs = list_output_times(timeline, [10 * round(index * 1000 / 30) for index in range(33)])
    assert [timeline.is_at_timestamp(time, frame.pts) for time, frame in outputs] == [
        True,
        False,
    ] * 32


@pytest.mark.parametrize(
    ("options", "rate", "count"),
    [
        ({"slow": 4}, 30, 120),
        ({"slow": 1.5}, 30, 45),
        ({"slow": 2, "factor": 2}, 60, 120),
        ({"slow": 3, "fps": 25}, 25, 75),
        ({"factor": 2.5}, 75, 75),
        ({"fps": 0.1}, Fraction(1, 10), 1),
    ],
)
def test_output_rate_and_frame_count_for_one_second(options, rate, count):
    timeline = create_timeline(Fraction(30), Fraction(1, 30), **options)
    times_s = [
        timeline.to_output_pts(0, time) * timeline.format.tick_s
        for time, _ in list_output_times(timeline, range(31))
    ]
    assert timeline.format.rate == rate
    assert times_s == [index / Fraction(rate) for index in range(count)]
    assert timeline.to_output_pts(0, 30) * timeline.format.tick_s == options.get("slow", 1)
