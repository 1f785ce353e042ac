"""Misses and false cuts of the cut detector, on edits and effects applied to real clips.

Every clip must be a single shot. Each trial is 16 frames with one event in the middle.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from jaxcam.io.video.reader import open_clip
from jaxcam.shots.cut_detection import CERTAIN_CUT, PROBABLE_CUT, detect_cuts
from jaxcam.shots.thumbnails import create_thumbnail

_WIDTH, _HEIGHT, _MAX_FRAMES = 256, 144, 450
_HALF, _TRIALS_PER_CLIP = 8, 8
_SKIP_RANGE = 15, 60
_OFFSETS = np.arange(-_HALF, _HALF)[:, None, None]

Effect = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def add_flash(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lights one to three frames, unevenly and up to saturation."""
    y, x = np.ogrid[:_HEIGHT, :_WIDTH]
    radius = np.hypot(x - rng.uniform(0, _WIDTH), y - rng.uniform(0, _HEIGHT))
    light = rng.uniform(0.5, 4) * np.exp(-((radius / rng.uniform(80, 400)) ** 2))
    return frames + (frames + 20) * light * np.isin(_OFFSETS, range(rng.integers(1, 4)))


def add_fade(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fades to black or white and back, in 3 to 8 frames each way."""
    level = rng.choice([16, 235])
    return level + (frames - level) * np.clip((abs(_OFFSETS) - 1) / rng.uniform(3, 8), 0, 1)


def add_blurred_pan(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pans by up to a fifth of the width a frame, with a 360-degree shutter."""
    speeds = rng.uniform(10, _WIDTH / 5) * np.exp(-((_OFFSETS.ravel() / rng.uniform(2, 5)) ** 2))
    panned = []
    for frame, speed, left in zip(frames, speeds, speeds.cumsum() - speeds / 2, strict=True):
        matrix = np.array([[1, 0, -left], [0, 1, 0]])
        frame = cv2.warpAffine(frame, matrix, (_WIDTH, _HEIGHT), borderMode=cv2.BORDER_REFLECT)
        panned.append(cv2.blur(frame, (round(speed) + 1, 1)))
    return np.stack(panned)


def add_fence(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Moves pickets across the view at an uneven speed, near their period."""
    period = rng.uniform(5, 24)
    steps = rng.uniform(0.2, 1.2) * period * rng.uniform(0.85, 1.15, _OFFSETS.shape)
    phase = 2 * np.pi * (np.arange(_WIDTH) + steps.cumsum(axis=0)) / period
    return frames + np.clip(0.5 + np.sin(phase) * period / 6, 0, 1) * (225 - frames)


def add_caption(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    text = np.zeros((_HEIGHT, _WIDTH), np.uint8)
    cv2.putText(text, "A line of dialogue", (int(rng.integers(80)), 132), 0, 0.5, (255,), 1)
    return frames + (text / 255) * (_OFFSETS >= 0) * (235 - frames)


EFFECTS: dict[str, Effect] = {
    "Flash": add_flash,
    "Fade": add_fade,
    "Blurred pan": add_blurred_pan,
    "Fence": add_fence,
    "Caption appears": add_caption,
}


def read_lumas(path: Path) -> np.ndarray:
    frames = islice(open_clip(path).read_frames(), _MAX_FRAMES)
    size = _WIDTH, _HEIGHT
    return np.stack([cv2.resize(x.planes[0], size, interpolation=cv2.INTER_AREA) for x in frames])


def generate_trials(clips: Sequence[np.ndarray]) -> Iterator[tuple[str, int, np.ndarray]]:
    """Yields the kind of event, the clip's index and the frames."""
    rng = np.random.default_rng(0)

    def sample_frames(clip: np.ndarray, count: int) -> np.ndarray:
        return clip[rng.integers(len(clip) - count + 1) :][:count]

    for index, clip in enumerate(clips):
        yield "Unedited", index, clip
        for _ in range(_TRIALS_PER_CLIP):
            other = clips[int(index + rng.integers(1, len(clips))) % len(clips)]
            yield "Cut", index, np.vstack([sample_frames(x, _HALF) for x in (clip, other)])
            count = min(2 * _HALF + int(rng.integers(*_SKIP_RANGE)), len(clip))
            frames = sample_frames(clip, count)
            yield "Jump cut", index, np.vstack([frames[:_HALF], frames[-_HALF:]])
            for name, add_effect in EFFECTS.items():
                frames = add_effect(sample_frames(clip, 2 * _HALF).astype(np.float32), rng)
                yield name, index, frames.clip(0, 255).astype(np.uint8)


def score_frames(frames: np.ndarray) -> np.ndarray:
    return np.array([*detect_cuts(enumerate(create_thumbnail(frame, 255) for frame in frames))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, help="two or more, 8-bit, of 32+ frames")
    clips = [read_lumas(path) for path in parser.parse_args().videos]
    cv2.setNumThreads(1)
    results: dict[str, list[float]] = {}
    unedited_s = 0.0
    for kind, _, frames in generate_trials(clips):
        start_s = time.process_time()
        scores = score_frames(frames)
        if kind == "Unedited":
            unedited_s += time.process_time() - start_s
            results.setdefault(kind, []).extend(scores[1:])
        else:
            results.setdefault(kind, []).append(scores.max() if kind in EFFECTS else scores[_HALF])
    print("| Event | Count | Probable cuts | Certain cuts |\n" + "| --- " * 4 + "|")
    for kind, scores in results.items():
        probable, certain = (sum(x >= low for x in scores) for low in (PROBABLE_CUT, CERTAIN_CUT))
        print(f"| {kind} | {len(scores)} | {probable} | {certain} |")
    print(f"{1e3 * unedited_s / sum(map(len, clips)):.2f} ms of CPU time an unedited frame")


if __name__ == "__main__":
    main()
