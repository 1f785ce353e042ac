"""Reaches arbitrary times with a network that predicts only the midpoint of a pair."""

from collections.abc import Callable

# Times are rounded to sixteenths, which takes at most four passes of the network.
SUBDIVISIONS = 16


class Bisector[Frames]:
    """Bisects the interval from `a` to `b`, and keeps the midpoints for later times."""

    def __init__(
        self, predict_midpoint: Callable[[Frames, Frames], Frames], a: Frames, b: Frames
    ) -> None:
        self._predict_midpoint = predict_midpoint
        self._frames = {0: a, SUBDIVISIONS: b}

    def compute_frame(self, t: float) -> Frames:
        frames, target = self._frames, round(t * SUBDIVISIONS)
        low, high = 0, SUBDIVISIONS
        while target not in frames:
            middle = (low + high) // 2
            if middle not in frames:
                frames[middle] = self._predict_midpoint(frames[low], frames[high])
            low, high = (low, middle) if target < middle else (middle, high)
        return frames[target]
