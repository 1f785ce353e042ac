"""Architectures and inference presets of both networks."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from jaxcam.config import check_network_dtype, make_bounded_field
from jaxcam.errors import JaxcamError

if TYPE_CHECKING:
    from jaxcam.ops.taps import Method

Quality = Literal["best", "fast"]
NetworkDtype = Literal["float32", "bfloat16"]

SCALES = 16, 8, 4, 2
"""Cell size in pixels of each level of the guided network, from the coarsest."""
EXTRAPOLATION_TIME = 2.0
"""The time of the frame after a pair whose frames are at times 0 and 1."""


class QualityPreset(NamedTuple):
    max_pixels: int
    """Larger frames are downscaled for the network. Synthesis is always at full resolution."""
    flow_cell: int
    level_count: int
    method: "Method"

    def compute_downscale_factor(self, height: int, width: int) -> int:
        return math.ceil(math.sqrt(height * width / self.max_pixels))


QUALITY_PRESETS: dict[Quality, QualityPreset] = {
    "best": QualityPreset(2_200_000, 2, 4, "lanczos"),
    "fast": QualityPreset(200_000, 4, 3, "cubic"),
}


def check_inference_options(quality: str, dtype: str) -> None:
    if quality not in get_args(Quality):
        raise JaxcamError(f"quality must be 'best' or 'fast', got {quality!r}")
    check_network_dtype(dtype)


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["guided", "paper"] = "guided"
    alignment: Literal["gcspa", "pcd"] = "gcspa"
    """With "pcd", a level reads only the next coarser level. With "gcspa", it reads them all."""
    groups: int = make_bounded_field(4, 1, 64)
    """Channel groups of a deformable convolution, each with its own offsets."""

    widths: tuple[int, ...] = (96, 64, 48, 32)
    """Channels of each level, from the coarsest. This and the next four are for "guided"."""
    depths: tuple[int, ...] = (6, 4, 3, 3)
    features: tuple[int, ...] = (32, 24, 16)
    """Encoder channels of each level except the finest, which aligns pixels."""
    taps: Literal[1, 3] = 1
    """Kernel size of the deformable convolutions."""
    # Batch records hash the `repr`, and also the parameters that this field adds.
    learns_path_trust: bool = field(default=False, repr=False)
    """Whether a network weights the cubic path through four frames, instead of a fixed rule."""

    channels: int = make_bounded_field(128, 2, 1024)
    """Feature channels. This and the next two are for "paper"."""
    blocks: int = make_bounded_field(40, 0, 200)
    """Residual blocks in the reconstruction stage."""
    extrapolates: bool = False

    def __post_init__(self) -> None:
        lists = self.widths, self.depths, self.features
        if tuple(map(len, lists)) != (4, 4, 3) or min(map(min, lists)) < 1:
            raise JaxcamError(
                "model.widths and model.depths take 4 positive numbers, and model.features 3; "
                f"got {self.widths}, {self.depths} and {self.features}"
            )
        aligned = self.features if self.kind == "guided" else (self.channels,)
        if any(channels % self.groups for channels in aligned):
            raise JaxcamError(f"model.groups = {self.groups} must divide each of {list(aligned)}")
