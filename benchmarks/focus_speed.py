"""Times lens smoothing through its Python API: streamed frames, single clips and a batch."""

from functools import partial
from itertools import cycle

import numpy as np

import jaxcam
from jaxcam.profiling.timing import time_call

_CLIP_FRAMES, _BATCH_SIZE, _HOUR_FRAMES = 300, 256, 108_000


def measure_table_row(weights: str) -> str:
    rng = np.random.default_rng(0)
    stream, positions = jaxcam.LensStream(weights=weights), cycle(rng.normal(3, 0.3, 99).tolist())
    frame_s = time_call(lambda: stream(next(positions)), 1).median_s
    smooth_clips = partial(jaxcam.smooth_lens, weights=weights)
    clip_s, batch_s, hour_s = (
        time_call(partial(smooth_clips, rng.normal(3, 0.3, shape)), 1).median_s
        for shape in (_CLIP_FRAMES, (_BATCH_SIZE, _CLIP_FRAMES), _HOUR_FRAMES)
    )
    frames_per_s = _BATCH_SIZE * _CLIP_FRAMES / batch_s
    cells = f"{1e6 * frame_s:.0f} | {1e3 * clip_s:.1f} | {frames_per_s:,.0f} | {hour_s:.2f}"
    return f"| {weights} | {cells} |"


def main() -> None:
    print("| Weights | Streamed frame, us | 10 s clip, ms | 256 of them, frames/s | An hour, s |")
    print("| --- " * 5 + "|")
    for weights in ("focus", "focus_blstm20_ma"):
        print(measure_table_row(weights))


if __name__ == "__main__":
    main()
