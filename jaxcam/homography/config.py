"""The network's settings. The defaults are the paper's."""

from dataclasses import dataclass, field
from typing import Literal

from jaxcam.config import make_bounded_field
from jaxcam.errors import JaxcamError
from jaxcam.ops.resizing import BT601_WEIGHTS

Stages = Literal["both", "network", "refinement"]
ShapeHW = tuple[int, int]

MAX_SIDE = 2048
LEVEL_STRIDES = 8, 4, 2
"""Pixels a token on each level of the transformer. Every level merges down to the first stride."""

AUTHORS_RGB_MEANS, AUTHORS_RGB_STDS = (102.60, 113.97, 118.93), (72.45, 68.81, 69.85)
"""The authors standardize each 8-bit channel by these, and then average the channels."""


@dataclass(frozen=True)
class ModelConfig:
    height: int = make_bounded_field(384, 16, MAX_SIDE)
    """With `width`, the network's input size. Images of any shape are resized to it."""
    width: int = make_bounded_field(512, 16, MAX_SIDE)
    channels: int = make_bounded_field(96, 8, 1024)
    """Token channels on the coarsest grid. They halve on each finer grid."""
    window: int = make_bounded_field(8, 1, 16)
    """The side of an attention window, in tokens."""
    depths: tuple[tuple[int, ...], ...] = ((6,), (4, 4), (2, 2, 2))
    """The number of Swin blocks in each stage of each level. A merge separates two stages."""
    heads: tuple[int, ...] = (24, 12, 3)
    decoder_heads: tuple[int, ...] = (24, 24, 12)
    matching: bool = False
    """Measures each token's motion, and fits the bases to it with the attention as weights."""
    mask_channels: int = make_bounded_field(64, 8, 512)
    mask_cell: Literal[1, 2, 4] = 1
    """The pooling factor at the input of the mask generator and the critic."""
    critic_channels: int = make_bounded_field(32, 1, 256)
    """Channels of the critic's first layer. They double in each of the other four."""
    # The next two are omitted from `repr`, which batch records hash.
    authors_conventions: bool = field(default=False, repr=False)
    """Normalizes the input and warps as the authors' code does. Their weights require it."""
    basis_scales: tuple[float, ...] = field(default=(1.0,) * 8, repr=False)
    """Multiplies the head's eight outputs, for weights that were trained on rescaled flow bases."""

    def __post_init__(self) -> None:
        multiple = LEVEL_STRIDES[0] * self.window
        if self.height % multiple or self.width % multiple:
            raise JaxcamError(
                f"model.height and model.width must be multiples of 8 * model.window = {multiple}, "
                f"got {self.height} and {self.width}"
            )
        if self.channels % 8 or self.mask_channels % 8:
            raise JaxcamError(
                "model.channels and model.mask_channels must be multiples of 8, "
                f"got {self.channels} and {self.mask_channels}"
            )
        if [len(stages) for stages in self.depths] != [1, 2, 3]:
            raise JaxcamError(
                f"model.depths must be three lists of 1, 2 and 3 integers, got {self.depths}"
            )
        if len(self.basis_scales) != 8:
            raise JaxcamError(f"model.basis_scales must be 8 numbers, got {self.basis_scales}")
        level_channels = [self.channels * stride // LEVEL_STRIDES[0] for stride in LEVEL_STRIDES]
        for key, widths in (("heads", level_channels), ("decoder_heads", [self.channels] * 3)):
            counts = getattr(self, key)
            if len(counts) != 3 or any(n < 1 or c % n for n, c in zip(counts, widths, strict=True)):
                raise JaxcamError(
                    f"model.{key} must be three integers that divide {widths}, got {counts}"
                )

    @property
    def shape_hw(self) -> ShapeHW:
        return self.height, self.width

    @property
    def rgb_weights(self) -> tuple[float, ...]:
        """The weights of the network's greyscale conversion. They sum to 1."""
        if not self.authors_conventions:
            return BT601_WEIGHTS
        return tuple(1 / std / sum(1 / s for s in AUTHORS_RGB_STDS) for std in AUTHORS_RGB_STDS)
