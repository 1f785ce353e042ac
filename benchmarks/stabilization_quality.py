"""The metrics of jaxcam's output as ratios to those of vid.stab, at vid.stab's crop."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

from benchmarks.processes import run_ffmpeg, run_stabilize, run_vidstab
from jaxcam.stabilization.evaluation.scores import measure_video_framing
from jaxcam.stabilization.evaluation.videos import GreyVideo, check_frame_counts
from jaxcam.stabilization.metrics import FramingMetrics, MotionMetrics, measure_motion

MARKER_PX = 4
ALLOWED_PX = 8
COLUMNS = ("crop", "jitter", "wobble", "sway", "sharpness", "distortion", "frames with a border")


def score_result(source: Path, result: Path) -> tuple[MotionMetrics, FramingMetrics]:
    before, after = GreyVideo(source), GreyVideo(result)
    check_frame_counts(before, after)
    return measure_motion(after.read_resized_frames(), before.fps), measure_video_framing(
        before, after
    )


def count_frames_with_border(source: Path, crop: float, directory: Path) -> int:
    """Colours the source's edge, which a repeated or mirrored border would move into the image."""
    marker_filter = f"hue=s=0,drawbox=color=magenta:thickness={MARKER_PX}"
    run_ffmpeg(
        source,
        ["-vf", marker_filter, "-an", "-qp", "0", "-preset", "ultrafast", "marked.mkv"],
        directory,
    )
    lossless = "--crf", "0", "--preset", "ultrafast"
    run_stabilize(
        directory / "marked.mkv", directory / "marked_output.mkv", "--crop", str(crop), *lossless
    )
    with av.open(str(directory / "marked_output.mkv")) as container:
        inside = np.s_[ALLOWED_PX:-ALLOWED_PX, ALLOWED_PX:-ALLOWED_PX]
        images = (f.to_ndarray(format="rgb24")[inside] for f in container.decode(video=0))
        return sum(bool((rgb[..., 0].astype(int) - rgb[..., 1] > 100).any()) for rgb in images)


def compare_with_vidstab(source: Path, directory: Path) -> list[float]:
    target = directory / "out.mp4"
    run_vidstab(source, target, preset="veryfast", shakiness=8)
    vidstab_motion, vidstab_view = score_result(source, target)
    run_stabilize(source, target, "--crop", str(vidstab_view.crop))
    motion, view = score_result(source, target)
    return [
        view.crop / vidstab_view.crop,
        motion.jitter / vidstab_motion.jitter,
        motion.wobble / vidstab_motion.wobble,
        motion.sway / vidstab_motion.sway,
        view.sharpness / vidstab_view.sharpness,
        view.distortion,
        count_frames_with_border(source, vidstab_view.crop, directory),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", type=Path)
    clips = parser.parse_args().clips

    def print_row(name: str, row: list[float]) -> None:
        print("|", " | ".join([name, *(f"{x:.2f}" for x in row[:-1]), f"{row[-1]:.0f}"]), "|")

    print("| Clip |", " | ".join(COLUMNS), "|\n" + "| --- " * (len(COLUMNS) + 1) + "|")
    rows = []
    with TemporaryDirectory() as directory:
        for clip in clips:
            rows.append(compare_with_vidstab(clip.resolve(), Path(directory)))
            print_row(clip.stem, rows[-1])
    *ratios, distortion, borders = np.transpose(rows)
    print_row("all", [*np.exp(np.log(ratios).mean(axis=1)), distortion.mean(), borders.sum()])


if __name__ == "__main__":
    main()
