"""How a clip's frames are stored, and their padded form that the device steps take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Shaped

from jaxcam.io.video.clip import PlaneGeometry
from jaxcam.runtime.buckets import get_bucket_shape, get_plane_shapes, pad_to_shape


@dataclass(frozen=True)
class FrameLayout:
    """Planar frames of one `dtype`, with values from `black` to `white`."""

    width: int
    height: int
    planes: tuple[PlaneGeometry, ...]
    dtype: np.dtype
    white: float
    black: float = 0
    pixel_aspect: float = 1
    display_axes: tuple[tuple[int, int], tuple[int, int]] = (1, 0), (0, 1)
    """The stored (x, y) directions that are displayed as right and as down."""

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def display_size(self) -> tuple[float, float]:
        """The (width, height) in square pixels."""
        return self.width * self.pixel_aspect, self.height

    @cached_property
    def bucket_shape(self) -> tuple[int, int]:
        return get_bucket_shape(self.height, self.width)

    @cached_property
    def padded_shapes(self) -> list[tuple[int, int]]:
        return get_plane_shapes(*self.bucket_shape, [spacing for spacing, _ in self.planes])

    @cached_property
    def plane_shapes(self) -> list[tuple[int, int]]:
        return get_plane_shapes(self.height, self.width, [spacing for spacing, _ in self.planes])

    @property
    def padded_bytes(self) -> int:
        return self.dtype.itemsize * sum(rows * columns for rows, columns in self.padded_shapes)

    def resize_frame(self, displayed_size: tuple[int, int] | None) -> Self:
        """Returns the layout that is displayed at `displayed_size`. None keeps this one."""
        if displayed_size is None:
            return self
        width, height = displayed_size if self.display_axes[0][0] else displayed_size[::-1]
        return replace(self, width=width, height=height, pixel_aspect=1)

    def describe_planes(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the shapes of the result of `pad_planes`."""
        return [jax.ShapeDtypeStruct((1, *shape), self.dtype) for shape in self.padded_shapes]

    def pad_planes(self, planes: Sequence[np.ndarray]) -> tuple[Shaped[np.ndarray, "1 h w"], ...]:
        """Pads a frame's first `len(planes)` planes to the bucket, and adds the batch axis."""
        shapes = zip(planes, self.padded_shapes, strict=False)
        return tuple(pad_to_shape(plane, *shape)[None] for plane, shape in shapes)

    def crop_planes(self, planes: Sequence[Any]) -> tuple[np.ndarray, ...]:
        """Reverses `pad_planes`."""
        shapes = zip(planes, self.plane_shapes, strict=True)
        return tuple(plane[0, :rows, :columns] for plane, (rows, columns) in shapes)
