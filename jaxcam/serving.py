"""The function of a model that `jaxcam export` serializes and `jaxcam profile --weights` times.

A system's `serving.py` defines `build_serving_function(model, **options)`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class ServingFunction(NamedTuple):
    function: Callable[..., Any]
    """Takes the model's `params`, then the inputs. It returns arrays in plain containers."""
    sample_inputs: Sequence[np.ndarray]
    """Typical values, each with a leading batch axis of length 1."""
    shape_specs: Sequence[str] | str = "n, ..."
    """The symbolic axes of each input, or of all, in the syntax of `jax.export`."""

    def build_input_specs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        specs = self.shape_specs
        return jax.export.symbolic_args_specs(
            tuple(self.sample_inputs), specs if isinstance(specs, str) else tuple(specs)
        )


def create_sample_pair(size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns two uint8 RGB frames of the (width, height) `size`, 2 pixels apart."""
    a = np.random.default_rng(0).integers(256, size=(1, *size[::-1], 3), dtype=np.uint8)
    return a, np.roll(a, 2, axis=2)
