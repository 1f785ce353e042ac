"""A range of a clip has the frames of the whole clip, and every other track stays synchronized."""

import math
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.io.video import video_file
from jaxcam.io.video.clip import ReadOptions
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.reader import open_clip, read_frames_from
from jaxcam.io.video.timecode import convert_timecode
from jaxcam.io.video.writer import open_writer
from tests.io.test_video_metadata import merge_tracks
from tests.media import make_numbered_frames, make_video, probe_media

SUFFIXES = [".mp4", ".mov", ".mkv", ".webm"]
TEXTURE = cv2.GaussianBlur(
    np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8), (0, 0), 1
)
FRAMES = np.stack([np.roll(TEXTURE, index, 1) for index in range(150)])
SHORT_GOP = {"x264-params": "keyint=12:min-keyint=12:scenecut=0", "preset": "veryfast"}
OPEN_GOP = {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
SOURCES = {
    "b_frames.mp4": {"options": SHORT_GOP},
    "open_gop.mp4": {"options": OPEN_GOP},
    "fragments.mp4": {"options": SHORT_GOP, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "variable.mp4": {
        "options": SHORT_GOP,
        "stamps": [5000 + 1000 * index + 400 * (index // 7) for index in range(len(FRAMES))],
    },
    "open_gop.mkv": {"options": OPEN_GOP},
    "no_index.mkv": {"options": SHORT_GOP, "muxer": {"live": "1"}},
    "duplicates.mkv": {
        "options": SHORT_GOP,
        "stamps": [1000 * (index - (index % 9 == 5)) for index in range(len(FRAMES))],
    },
    "intra_refresh.mkv": {"options": {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}},
    "broadcast.ts": {"options": OPEN_GOP},
    "interlaced.mkv": {"options": {"x264-params": "keyint=12:scenecut=0:tff=1"}},
    "program.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "packed.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "raw.h264": {"options": SHORT_GOP},
}


def assert_excerpts_match_whole_clip(path, ranges):
    whole = open_clip(path)
    frames, tick_s = list(whole.read_frames()), whole.format.tick_s
    times_s = [float((frame.pts - frames[0].pts) * tick_s) for frame in frames]
    for first, stop in ranges:
        end_s = times_s[stop] if stop else None
        clip = open_clip(path, options=ReadOptions(times_s[first], end_s))
        expected, actual = frames[first:stop], list(clip.read_frames())
        assert clip.frame_count == len(actual) == len(expected)
        assert clip.excerpt.start_s == pytest.approx(times_s[first])
        assert clip.excerpt.first_index == first
        for frame, original in zip(actual, expected, strict=True):
            assert frame[1:] == (original.pts - expected[0].pts, original.duration)
            assert all(map(np.array_equal, frame.planes, original.planes))


@pytest.mark.parametrize("name", SOURCES)
def test_excerpt_equals_a_slice_of_the_whole_clip(tmp_path, name):
    path = make_video(tmp_path / name, FRAMES, **SOURCES[name])
    assert_excerpts_match_whole_clip(path, [(0, 5), (1, 2), (47, 60), (48, 61), (110, None)])


def test_excerpt_after_a_clock_reset_is_on_the_continuous_clock(tmp_path):
    parts = [make_video(tmp_path / "part.ts", f).read_bytes() for f in (FRAMES[:40], FRAMES[40:90])]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert_excerpts_match_whole_clip(tmp_path / "joined.ts", [(5, 10), (35, 45), (60, None)])


def test_excerpt_of_images_equals_a_slice_and_decodes_no_skipped_image(tmp_path):
    for index, frame in enumerate(FRAMES[:9]):
        cv2.imwrite(str(tmp_path / f"{index}.png"), frame)
    assert_excerpts_match_whole_clip(tmp_path, [(0, 2), (3, 7), (8, None)])
    (tmp_path / "1.png").write_bytes(b"undecodable")
    assert len(list(open_clip(tmp_path, fps=2, options=ReadOptions(1, 3)).read_frames())) == 4
    assert [frame.pts for frame in read_frames_from(open_clip(tmp_path, fps=2), 3.2)] == [7, 8]


@pytest.mark.parametrize("name", ["b_frames.mp4", "open_gop.mkv", "broadcast.ts"])
def test_excerpt_decodes_only_nearby_frames(tmp_path, monkeypatch, name):
    path, decoded = make_video(tmp_path / name, FRAMES, **SOURCES[name]), []

    def record_frames(frames):
        return (decoded.append(frame) or frame for frame in frames)

    monkeypatch.setattr(video_file, "deinterlace_frames", record_frames)
    assert len(list(open_clip(path, options=ReadOptions(2.5, 2.6)).read_frames())) == 3
    # A group of 12, the lookahead of 8, and a frame for each of up to 16 threads.
    assert len(decoded) <= 40


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        (-1, None, "start must be"),
        (math.nan, None, "start must be"),
        (2, 2, "end must be greater than start=2"),
        (None, 0, "end must be greater"),
        (1, None, r"start=1 is after the last frame of .*, at 0\.300 s"),
        (1e30, None, "is after the last frame"),
        (0.11, 0.12, r"no frame from start=0\.11 to end=0\.12; the next is at 0\.133 s"),
    ],
)
def test_invalid_range_is_rejected(tmp_path, start, end, message):
    path = make_video(tmp_path / "in.mp4", FRAMES[:10])
    with pytest.raises(JaxcamError, match=message):
        open_clip(path, options=ReadOptions(start, end))


def test_frame_rate_for_a_video_file_is_rejected(tmp_path):
    with pytest.raises(JaxcamError, match=r"--fps .* is a video with its own timestamps"):
        open_clip(make_video(tmp_path / "in.mp4", FRAMES[:2]), fps=24)


def write_excerpt(source, suffix, start=None, end=None, slowdown=1):
    clip, target = (
        open_clip(source, options=ReadOptions(start, end)),
        source.with_name(f"o{suffix}"),
    )
    with open_writer(
        target, clip.format, Encoding(), source=clip, slowdown=Fraction(slowdown)
    ) as write_frame:
        for frame in clip.read_frames():
            write_frame(
                frame._replace(pts=frame.pts * slowdown, duration=frame.duration * slowdown)
            )
    return target


def read_samples(path):
    """Returns the first channel, with the time of each sample."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return frames[0].time + np.arange(len(samples)) / frames[0].sample_rate, samples


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("name", "sound"),
    [("in.mp4", "aac"), ("in.mkv", "libopus"), ("in.mov", "pcm_s16le"), ("in.ts", "aac")],
)
def test_audio_of_an_excerpt_is_synchronized(tmp_path, name, sound, suffix):
    source = make_video(tmp_path / name, FRAMES, options=SHORT_GOP, sound=sound, tone_start_s=3.3)
    before = probe_media(source)
    target = write_excerpt(source, suffix, 3.09, 3.6)
    after = probe_media(target)
    np.testing.assert_allclose(after.times_s, np.arange(15) / 30, atol=1e-3)
    assert after.beep_s == pytest.approx(before.beep_s - before.times_s[93], abs=2e-3)
    times_s, _ = read_samples(target)
    # One packet lasts about 21 ms.
    np.testing.assert_allclose(times_s[[0, -1]], [0, 0.5], atol=0.025)


@pytest.mark.parametrize(
    ("suffix", "slowdown", "start"), [(".mp4", 2, None), (".webm", 3, None), (".mkv", 8, 0.3)]
)
def test_slowed_audio_keeps_its_pitch_and_is_synchronized(tmp_path, suffix, slowdown, start):
    source = make_video(tmp_path / "in.mp4", FRAMES[:30], sound="aac", tone_start_s=0.6)
    target = write_excerpt(source, suffix, start, slowdown=slowdown)
    times_s, samples = read_samples(target)
    onset_s, duration_s = slowdown * (np.array([0.6, 1]) - (start or 0))
    # Within half a source frame.
    assert probe_media(target).beep_s == pytest.approx(onset_s, abs=slowdown / 60)
    assert times_s[-1] == pytest.approx(duration_s, abs=0.025)
    tone = samples[(times_s > onset_s + 0.1) & (times_s < duration_s - 0.1 * slowdown)]
    peak_hz = np.abs(np.fft.rfft(tone)).argmax() * 48000 / len(tone)
    assert peak_hz == pytest.approx(1000, abs=5)
    assert tone.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.05)


def add_cues_and_chapters(source, intervals_s):
    """Returns a Matroska copy with a subtitle and a chapter for each interval."""
    times = [[f"00:00:{time_s:06.3f}".replace(".", ",") for time_s in pair] for pair in intervals_s]
    cues = (f"{n}\n{start} --> {end}\ncue {n}\n\n" for n, (start, end) in enumerate(times))
    source.with_suffix(".srt").write_text("".join(cues))
    with (
        av.open(str(source)) as video,
        av.open(str(source.with_suffix(".srt"))) as text,
        av.open(str(source.with_suffix(".mkv")), "w") as output,
    ):
        streams = [output.add_stream_from_template(c.streams[0]) for c in (video, text)]
        output.set_chapters(
            [
                {"id": n + 1, "start": round(1000 * start), "end": round(1000 * end)}
                | {"time_base": Fraction(1, 1000), "metadata": {"title": f"cue {n}"}}
                for n, (start, end) in enumerate(intervals_s)
            ]
        )
        for container, stream in zip((text, video), streams[::-1], strict=True):
            for packet in container.demux():
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    return source.with_suffix(".mkv")


@pytest.mark.parametrize("slowdown", [1, 4])
def test_subtitles_and_chapters_are_clipped_and_shifted(tmp_path, slowdown):
    video = make_video(tmp_path / "in.mp4", FRAMES, options=SHORT_GOP)
    source = add_cues_and_chapters(video, [(0, 0.2), (0.2, 3.2), (3.5, 4.5), (4.6, 4.9)])
    with av.open(str(write_excerpt(source, ".mkv", 3, 4, slowdown))) as result:
        chapters = {
            chapter["metadata"]["title"]: [
                chapter[key] * chapter["time_base"] for key in ("start", "end")
            ]
            for chapter in result.chapters()
        }
        cues = {
            bytes(packet).decode(): [packet.pts / 1000, (packet.pts + packet.duration) / 1000]
            for packet in result.demux(subtitles=0)
            if packet.size
        }
    for intervals in (cues, chapters):
        assert list(intervals) == ["cue 1", "cue 2"]
        expected_s = slowdown * np.array([[0, 0.2], [0.5, 1]])
        np.testing.assert_allclose(np.array(list(intervals.values()), float), expected_s, atol=1e-3)


def test_simultaneous_subtitles_do_not_delay_later_ones(tmp_path):
    video = make_video(tmp_path / "in.mp4", FRAMES[:60])
    source = add_cues_and_chapters(video, [(0.1, 1), (0.1, 0.9), (1.5, 1.9)])
    with av.open(str(write_excerpt(source, ".mkv"))) as result:
        starts_ms = [packet.pts for packet in result.demux(subtitles=0) if packet.size]
    np.testing.assert_allclose(starts_ms, [100, 100, 1500], atol=1)


def test_second_video_track_is_trimmed_by_an_edit_list_or_reported(tmp_path, caplog):
    second = make_numbered_frames(len(FRAMES))
    paths = [
        make_video(tmp_path / f"{n}.mp4", f, options=SHORT_GOP)
        for n, f in enumerate((FRAMES, second))
    ]
    merge_tracks(tmp_path / "in.mp4", *paths)
    with av.open(str(write_excerpt(tmp_path / "in.mp4", ".mp4", 3.1, 3.5))) as result:
        frames = list(result.decode(video=1))[:12]
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(12) / 30, atol=1e-3)
    for frame, expected in zip(frames, probe_media(paths[1]).frames[93:], strict=False):
        assert (frame.to_ndarray() == expected.to_ndarray()).all()
    write_excerpt(tmp_path / "in.mp4", ".mkv", 3.1, 3.5)
    assert "cannot start video track 1 between key frames" in caplog.text


def test_timecode_labels_the_first_frame_of_an_excerpt(tmp_path):
    source = make_video(tmp_path / "in.mov", FRAMES[:60], tags={"timecode": "01:59:59:15"})
    with av.open(str(write_excerpt(source, ".mov", 1.2))) as result:
        assert result.streams.video[0].metadata["timecode"] == "02:00:00:21"


@pytest.mark.parametrize(
    ("timecode", "fps", "frame_count", "expected"),
    [
        ("00:00:59;29", 30, 1, "00:01:00;02"),
        ("00:09:59;29", 30, 1, "00:10:00;00"),
        ("00:01:00;02", 30, 0, "00:01:00;02"),
        ("00:00:00;00", 30, 107_892, "01:00:00;00"),
        ("00:00:59;59", 60, 1, "00:01:00;04"),
        ("23:59:59:23", 24, 2, "00:00:00:01"),
    ],
)
def test_timecode_follows_the_smpte_counting_rules(timecode, fps, frame_count, expected):
    rate = Fraction(1000 * fps, 1001)
    assert convert_timecode(timecode, rate, rate, float(frame_count / rate)) == expected


def test_slowed_audio_follows_a_change_of_layout_and_a_gap(tmp_path):
    """The second recording is stereo, and the first has audio for only its first half."""
    parts = []
    for index, (layout, duration_s) in enumerate([("mono", 0.5), ("stereo", 1)]):
        with av.open(str(path := tmp_path / f"{index}.ts"), "w") as output:
            video = output.add_stream("mpeg2video", 30, width=64, height=48, max_b_frames=0)
            audio = output.add_stream("mp2", 48000, layout=layout)
            wave = 0.5 * index * np.sin(np.arange(int(48000 * duration_s)) / 8, dtype=np.float32)
            frame = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 48000 * (1 + index)
            frame.time_base = Fraction(1, 48000)
            packets = [*audio.encode(frame), *audio.encode(None)]
            for number, rgb in enumerate(FRAMES[:30]):
                image = av.VideoFrame.from_ndarray(rgb, "rgb24")
                image.pts = 30 * (1 + index) + number
                packets += video.encode(image)
            output.mux(sorted(packets + video.encode(None), key=lambda p: p.dts * p.time_base))
        parts.append(path.read_bytes())
    (tmp_path / "in.ts").write_bytes(b"".join(parts))
    result = probe_media(write_excerpt(tmp_path / "in.ts", ".mp4", slowdown=2))
    assert result.beep_s == pytest.approx(result.times_s[30], abs=2 / 60)
