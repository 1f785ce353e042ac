"""The result of aligning two images."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

Matrix = Float[np.ndarray, "3 3"]

MIN_CONFIDENCE = 0.5
"""A matrix with a lower confidence should not be used."""


class Alignment(NamedTuple):
    matrix: Float[np.ndarray, "*batch 3 3"]
    """Maps the first image's points to the second's, as in `cv2.perspectiveTransform`."""
    mask: Float[np.ndarray, "*batch h w"]
    """Spans the first image: 1 where its motion follows `matrix`, and 0 where it does not."""
    confidence: Float[np.ndarray, "*batch"]
    method: Any
    """The source of the initial matrix: "network" or "features". A batch has an array of these."""
    attention: Float[np.ndarray, "*batch 8 rows columns"]
    """The attention of each of the network's weight tokens over the first image."""
