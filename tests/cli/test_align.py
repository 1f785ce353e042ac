"""The command, with a fake estimator."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from jaxcam import JaxcamError
from jaxcam.homography.files import align_images, align_video
from tests.commands import dispatch_command
from tests.homography.fakes import (
    PERSPECTIVE,
    build_translation,
    load_image,
    make_fake_estimator,
    render_scene,
    save_image,
)
from tests.media import make_video, probe_media

pytestmark = pytest.mark.unoptimized

MATRICES = [build_translation(5, -3), PERSPECTIVE]
VISUALIZATIONS = "attention", "mask", "overlay"


@pytest.fixture
def run_align(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_image(Path("a.png"), render_scene())
    save_image(Path("b.png"), render_scene(MATRICES[0]))

    def run_command(line, *matrices):
        fake_estimator = make_fake_estimator(*matrices)
        monkeypatch.setattr("jaxcam.homography.estimator.estimate_pairs", fake_estimator)
        return dispatch_command("align", *line.split())

    return run_command


def make_moving_video(name="in.mp4", **options):
    frames = np.stack([render_scene(matrix) for matrix in (None, *MATRICES)])
    return make_video(Path(name), frames, **{"options": {"crf": "1"}} | options)


def list_files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


def test_without_output_matrices_are_only_printed(run_align, capsys):
    assert run_align("a.png b.png", PERSPECTIVE) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "b.png: confidence 0.90, method network"
    np.testing.assert_allclose(np.loadtxt(lines[2:]), PERSPECTIVE)
    assert run_align("a.png b.png --json", PERSPECTIVE) == 0
    images = json.loads(capsys.readouterr().out)["images"]
    assert [record["matrix"] for record in images] == [np.eye(3).tolist(), PERSPECTIVE.tolist()]
    assert list_files() == ["a.png", "b.png"]


def test_pair_is_written_to_one_image(run_align):
    assert run_align("a.png b.png -o c.png --crop --pictures", MATRICES[0]) == 0
    np.testing.assert_array_equal(load_image("c.png"), render_scene()[3:, :-5])
    assert list_files() == [
        "a.png",
        "b.png",
        *(f"c-{name}.png" for name in VISUALIZATIONS),
        "c.png",
    ]
    assert (
        run_align("a.png b.png -o c.png --crop --force --reference b.png", build_translation(-5, 3))
        == 0
    )
    np.testing.assert_array_equal(load_image("c.png"), load_image("b.png")[:-3, 5:])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_icc_profile_is_preserved(run_align, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(render_scene()).save("b.jpg", icc_profile=profile)
    assert run_align(f"a.png b.jpg -o c{suffix}", np.eye(3)) == 0
    with Image.open(f"c{suffix}") as result, Image.open("b.jpg") as source:
        assert result.info["icc_profile"] == profile
        assert np.abs(np.array(result, int) - np.array(source)).mean() < 2


def test_force_preserves_the_existing_output_of_an_untrusted_image(run_align, caplog):
    assert run_align("a.png b.png -o out", MATRICES[0]) == 0
    expected = Path("out/b.png").read_bytes()
    assert run_align("a.png b.png -o out --force", None) == 1
    assert Path("out/b.png").read_bytes() == expected
    assert "out/b.png is from an earlier run" in caplog.text


@pytest.mark.parametrize("inputs", ["in -o out/in", "--list list.txt -o out"])
def test_force_removes_the_unmodified_outputs_of_removed_images(run_align, inputs):
    Path("list.txt").write_text("in")
    for name in ("a", "b", "edited", "removed"):
        save_image(Path(f"in/{name}.png"), render_scene())
    assert run_align(f"{inputs} --pictures --merge mean", *[np.eye(3)] * 3) == 0
    save_image(Path("out/in/edited.png"), 255 - render_scene())
    os.utime("out/in/edited.png", (2**32, 2**32))
    for name in ("edited", "removed"):
        Path(f"in/{name}.png").unlink()
    assert run_align(f"{inputs} --force --format tif", np.eye(3)) == 0
    names = [path.removeprefix("out/in/") for path in list_files() if path.startswith("out/in/")]
    assert names == ["a.tif", "b.tif", "edited.png", "matrices.json"]


def test_force_keeps_the_outputs_of_another_burst(run_align):
    assert run_align("a.png b.png -o out", np.eye(3)) == 0
    for name in "cd":
        save_image(Path(f"{name}.png"), render_scene())
    assert run_align("c.png d.png -o out --force", np.eye(3)) == 0
    assert len(list(Path("out").glob("*.png"))) == 4


@pytest.mark.parametrize(("option", "expected"), [("jpg", "JPEG"), (".TIF", "TIFF")])
def test_format_applies_to_aligned_and_merged_images(run_align, option, expected):
    Path("b.png").rename("merged.png")
    assert run_align(f"a.png merged.png -o out --merge mean --format {option}", MATRICES[0]) == 0
    report = json.loads(Path("out/matrices.json").read_text())
    names = [*(record["output"] for record in report["images"]), report["merged"]]
    assert [Path(name).stem for name in names] == ["0-a", "1-merged", "merged"]
    for name in names:
        with Image.open(f"out/{name}") as image:
            assert image.format == expected


@pytest.mark.parametrize("method", ["mean", "median"])
@pytest.mark.parametrize("crop", ["", "--crop"])
def test_merge_omits_uncovered_pixels_and_untrusted_images(run_align, capsys, method, crop):
    save_image(Path("c.png"), render_scene(PERSPECTIVE, dtype=np.uint16))
    save_image(Path("d.png"), 0 * render_scene())
    line = f"a.png b.png c.png d.png -o m.png --merge {method} --json {crop}"
    assert run_align(line, *MATRICES, None) == 1
    window = json.loads(capsys.readouterr().out)["crop"]
    x, y, width, height = window.values() if crop else (0, 0, 96, 64)
    expected = render_scene(dtype=np.uint16)[y : y + height, x : x + width]
    np.testing.assert_allclose(load_image("m.png"), expected, atol=0.015 * 65535)


def test_merge_of_only_the_reference_is_not_written(run_align):
    assert run_align("a.png b.png -o m.png --merge mean", None) == 1
    assert list_files() == ["a.png", "b.png"]


@pytest.mark.parametrize("option", ["", "--keep-location"])
def test_merged_image_has_the_exif_data_of_the_reference(run_align, option):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 51.0, 27.0)}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ExposureTime: 0.125}
    Image.fromarray(render_scene()).save("b.png", exif=exif)
    assert run_align(f"a.png b.png --reference 1 -o m.jpg --merge median {option}", np.eye(3)) == 0
    with Image.open("m.jpg") as result:
        assert result.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ExposureTime] == 0.125
        assert bool(result.getexif().get_ifd(ExifTags.IFD.GPSInfo)) == bool(option)


def test_python_forms_match_the_command(run_align, monkeypatch):
    make_moving_video()
    assert run_align("a.png b.png -o cli --merge median --format tif --crop", MATRICES[0]) == 0
    assert run_align("in.mp4 -o cli.mp4 --reference 1 --crf 30", *MATRICES) == 0
    fake_estimator = make_fake_estimator(MATRICES[0], *MATRICES)
    monkeypatch.setattr("jaxcam.homography.estimator.estimate_pairs", fake_estimator)
    align_images(
        ["a.png", "b.png"], output_directory="api", merge="median", format="tif", crop=True
    )
    for path in Path("cli").iterdir():
        assert Path("api", path.name).read_bytes() == path.read_bytes()
    align_video("in.mp4", "api.mp4", reference=1, crf=30)
    np.testing.assert_array_equal(probe_media("api.mp4").rgb, probe_media("cli.mp4").rgb)


def test_directory_is_read_in_natural_order(run_align, capsys):
    for index in (1, 2, 10):
        save_image(Path(f"in/{index}.png"), render_scene())
    assert run_align("in -o out --reference 1 --pictures --json", *MATRICES) == 0
    report = json.loads(Path("out/matrices.json").read_text())
    printed = json.loads(capsys.readouterr().out)
    for record in printed["images"]:
        record.update(source=f"../{record['source']}", output=Path(record["output"]).name)
    assert report == printed
    assert [Path(record["output"]).stem for record in report["images"]] == ["1", "2", "10"]
    assert [record["method"] for record in report["images"]] == ["network", "reference", "network"]
    assert len(list(Path("out/pictures").iterdir())) == 2 * len(VISUALIZATIONS)


def test_low_confidence_fails_and_writes_no_image(run_align):
    assert run_align("a.png b.png -o c.png", None) == 1
    assert not Path("c.png").exists()


@pytest.mark.parametrize(
    ("name", "options", "expected_format"),
    [
        ("in.mp4", {"sound": "aac", "stamps": [0, 1000, 4000], "rotation": (90,)}, "yuv420p"),
        ("in.mkv", {"codec": "ffv1", "pix_fmt": "yuv422p10le", "options": {}}, "yuv422p10le"),
        ("in.mov", {"codec": "png", "pix_fmt": "rgb24", "options": {}}, "yuv420p"),
    ],
)
def test_video_is_aligned_and_keeps_format_timestamps_and_audio(
    run_align, name, options, expected_format
):
    source = probe_media(make_moving_video(name, **options))
    assert run_align(f"{name} -o out --crop --crf 1", *MATRICES) == 0
    result, report = probe_media(f"out/{name}"), json.loads(Path("out/matrices.json").read_text())
    x, y, width, height = report["crop"].values()
    expected = source.rgb[0, y : y + height, x : x + width]
    assert np.abs(result.rgb.astype(int) - expected).mean(axis=(1, 2, 3)).max() < 2.5
    assert result.first.format.name == expected_format
    assert result.first.rotation == source.first.rotation
    np.testing.assert_allclose(result.times_s, source.times_s, atol=1e-3)
    times_s = [record["time_s"] for record in report["images"]]
    np.testing.assert_allclose(times_s, source.times_s, atol=1e-3)
    assert getattr(result, "sound_packets", None) == getattr(source, "sound_packets", None)


def test_range_of_a_video_is_aligned_and_keeps_its_source_times(run_align):
    source = probe_media(make_moving_video())
    start_s = source.times_s[1] - 1e-3
    matrix = MATRICES[1] @ np.linalg.inv(MATRICES[0])
    assert run_align(f"in.mp4 -o out --format mkv --crop --crf 1 --start {start_s}", matrix) == 0
    report = json.loads(Path("out/matrices.json").read_text())
    times_s = [record["time_s"] for record in report["images"]]
    np.testing.assert_allclose(times_s, source.times_s[1:], atol=1e-3)
    x, y, width, height = report["crop"].values()
    expected, actual = source.rgb[1, y : y + height, x : x + width], probe_media("out/in.mkv").rgb
    assert len(actual) == 2
    assert np.abs(actual.astype(int) - expected).mean(axis=(1, 2, 3)).max() < 2.5


@pytest.mark.parametrize("output", ["out/in/%06d.png", "out --format png"])
def test_video_is_written_as_an_image_sequence(run_align, output):
    source = probe_media(make_moving_video())
    assert run_align(f"in.mp4 -o {output} --end {source.times_s[2] - 1e-3}", MATRICES[0]) == 0
    frames = np.stack([load_image(path) for path in sorted(Path("out/in").glob("*.png"))])
    assert len(frames) == 2
    assert np.abs(frames[..., ::-1].astype(int) - source.rgb[0])[:, 4:, :-6].mean() < 2.5
    with pytest.raises(JaxcamError, match="use --force"):
        run_align(f"in.mp4 -o {output}")


def test_video_border_is_black_and_untrusted_frames_are_unwarped(run_align, caplog):
    source = probe_media(make_moving_video())
    assert run_align("in.mp4 -o out.mp4 --crf 1 --reference 1", build_translation(20, 0), None) == 1
    result = probe_media("out.mp4").rgb.astype(int)
    assert result[0, :, -14:].max() < 4
    assert np.abs(result[1:] - source.rgb[1:]).mean() < 1
    assert run_align("in.mp4 -o out --pictures", None, None) == 1
    assert len(list(Path("out/pictures").iterdir())) == 2 * len(VISUALIZATIONS)
    prefixes = [line.split(" did not")[0] for line in caplog.messages]
    assert prefixes == ["in.mp4: frame 2", "in.mp4: frames 1 to 2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png", "at least two images"),
        ("a.png missing.png", "missing.png does not exist"),
        ("missing.mp4", "missing.mp4 does not exist"),
        ("a.png in.mp4", "the only input"),
        ("a.png b.png --reference 2", "from 0 to 1"),
        ("a.png b.png --pictures", "requires -o"),
        ("a.png b.png --merge mean", "--merge requires -o"),
        ("a.png b.png --merge mean -o b.png --force", "never overwritten"),
        ("a.png b.png --merge mean -o c.png --pictures", "a directory with --merge"),
        ("in.mp4 --merge mean -o c.png", "only to images"),
        ("a.png b.png -o out --format gif", "must be one of png"),
        ("a.png b.png -o c.png --format jpg", "--format requires a directory"),
        ("in.mp4 -o c.mp4 --format mkv", "--format requires a directory"),
        ("in.mp4 -o out --format gif", "must be one of"),
        ("in.mp4 -o a.png/%02d.png", "not a directory"),
        ("a.png b.png --start 1", "only to video input"),
        ("a.png b.png --crf 3", "only to video output"),
        ("a.png b.png -o b.png --force", "never overwritten"),
        ("a.png b.png -o . --force", "never overwritten"),
        ("a.png b.png -o old", "use --force"),
        ("a.png b.png -o a.png/out", "not a directory"),
        ("a.png b.png -o c.mp4", "must end in"),
        ("a.png b.png b.png -o c.png", "must be a directory"),
        ("in.mp4 -o old", "use --force"),
        ("in.mp4 -o . --force", "never overwritten"),
        ("in.mp4 -o c.png", "must end in"),
        ("in.mp4 -o c.mp4 --codec none", "no video encoder"),
        ("in.mp4 -o c.mp4 --pictures", "must be a directory"),
        ("in.mp4 --reference 3", "no frame 3"),
        ("in.mp4 --reference a.png", "a frame index"),
    ],
)
def test_invalid_arguments_raise_before_estimation(run_align, line, message):
    make_moving_video()
    Path("old").mkdir()
    Path("old/matrices.json").touch()
    before = list_files()
    with pytest.raises(JaxcamError, match=message):
        run_align(line)
    assert list_files() == before


def test_video_of_one_frame_needs_no_estimation(tmp_path):
    source = make_video(tmp_path / "in.mkv", render_scene()[None])
    assert dispatch_command("align", source, "-o", tmp_path / "out.mkv") == 0
    assert len(probe_media(tmp_path / "out.mkv").rgb) == 1


def test_every_page_of_a_tiff_stack_is_aligned(run_align):
    first, *others = (Image.fromarray(render_scene(matrix)) for matrix in (None, *MATRICES))
    first.save("stack.tif", save_all=True, append_images=others)
    assert run_align("stack.tif -o out --crop", *MATRICES) == 0
    records = json.loads(Path("out/matrices.json").read_text())["images"]
    assert [(r["page"], r["output"]) for r in records] == [(i, f"stack-{i}.tif") for i in range(3)]
    reference, *results = (load_image(f"out/stack-{i}.tif").astype(int) for i in range(3))
    assert np.abs(np.stack(results) - reference).mean() < 1


def test_matrices_file_has_paths_relative_to_itself(run_align, tmp_path):
    line = f"{tmp_path}/a.png b.png -o {tmp_path}/x/y"
    assert run_align(line, MATRICES[0]) == 0
    records = json.loads(Path("x/y/matrices.json").read_text())["images"]
    paths = [(record["source"], record["output"]) for record in records]
    assert paths == [("../../a.png", "a.png"), ("../../b.png", "b.png")]


@pytest.mark.parametrize("option", ["", "--keep-location"])
def test_location_is_kept_only_on_request(run_align, option):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 51.0, 27.0)}
    Image.fromarray(render_scene(MATRICES[0])).save("b.png", exif=exif)
    assert run_align(f"a.png b.png -o c.png {option}", MATRICES[0]) == 0
    with Image.open("c.png") as result:
        assert bool(result.getexif().get_ifd(ExifTags.IFD.GPSInfo)) == bool(option)
    make_moving_video(tags={"location": "+48.8577+002.2950/"})
    assert run_align(f"in.mp4 -o out.mp4 {option}", *MATRICES) == 0
    assert ("location" in probe_media("out.mp4").tags) == bool(option)
