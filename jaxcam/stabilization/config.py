"""The `[model]` and `[task]` tables of a recipe, and the sizes that all stages share."""

from dataclasses import dataclass
from typing import Literal

from jaxcam.config import make_bounded_field

CELL_SIZE = 8
"""The side of a flow cell, in thumbnail pixels."""
DEFAULT_CELL_COUNT = 40 * 23
CHUNK_FRAMES = 16
"""Frames in one item of the steps that depend on neighbouring frames."""
TEMPORAL_RADIUS = 4
"""Frames that the network reads on either side of the frame that it warps."""


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["3d", "2d"] = "3d"
    """A 2D CNN takes the nine frames as the input channels of one layer."""
    channels: int = make_bounded_field(32, 2, 512)
    cells: int = make_bounded_field(DEFAULT_CELL_COUNT, DEFAULT_CELL_COUNT, 16 * DEFAULT_CELL_COUNT)
    """The approximate number of flow cells in a frame."""
    halvings: int = make_bounded_field(0, 0, 3)
    """The warp's grid is coarser than the flow's by a factor of `2**halvings`."""
    masked: bool = True
    """If false, occluded, textureless and foreground cells have full weight."""


@dataclass(frozen=True)
class TaskConfig:
    videos: str = ""
    """A directory. If empty, only synthetic scenes are used."""
    validation_videos: str = ""
    """A directory. If empty, every sixth of `videos` is held out."""
    scenes: int = make_bounded_field(256, 0)
    """The number of synthetic clips. Their textures come from `videos`, if that is set."""
    validation_windows: int = make_bounded_field(256, 1)
    pool: int = make_bounded_field(512, 1)
    """Clips kept in memory, at 2.6 MB each for the default `model.cells`."""
    reuse: int = make_bounded_field(256, 1)
    """Examples drawn before a clip of the pool is replaced."""
    shape_cost: float = make_bounded_field(4.0, 0)
    size_cost: float = make_bounded_field(0.3, 0)
