"""Smooth random motion, as sums of sines whose amplitudes fall with their frequency."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_SINE_COUNT = 12


class SineMixture(NamedTuple):
    amplitudes: Float[np.ndarray, "sines axes"]
    frequencies_hz: Float[np.ndarray, "sines axes"]
    phases: Float[np.ndarray, "sines axes"]

    @classmethod
    def sample_random(
        cls, seed: Sequence[int], rms: Float[np.ndarray, "axes"], band_hz: tuple[float, float]
    ) -> "SineMixture":
        """Draws frequencies log-uniformly from `band_hz`, with each axis scaled to its `rms`."""
        rng = np.random.default_rng(seed)
        low_hz, high_hz = band_hz
        frequencies_hz = low_hz * (high_hz / low_hz) ** rng.random((_SINE_COUNT, len(rms)))
        phases = rng.uniform(0, 2 * np.pi, frequencies_hz.shape)
        amplitudes = rms / frequencies_hz / np.sqrt((frequencies_hz**-2).sum(axis=0) / 2)
        return cls(amplitudes, frequencies_hz, phases)

    def __call__(self, times_s: Float[np.ndarray, "times"]) -> Float[np.ndarray, "times axes"]:
        angles = 2 * np.pi * self.frequencies_hz * times_s[:, None, None] + self.phases
        return (self.amplitudes * np.sin(angles)).sum(axis=1)

    def compute_derivative(self) -> "SineMixture":
        amplitudes = 2 * np.pi * self.frequencies_hz * self.amplitudes
        return SineMixture(amplitudes, self.frequencies_hz, self.phases + np.pi / 2)
