"""The exported aligner: `(a, b)` as uint8 `[n, H, W, 3]`, to the fields of `steps.Estimate`."""

from jaxtyping import Array

from jaxcam.config import check_network_dtype
from jaxcam.errors import JaxcamError
from jaxcam.homography.model import build_model
from jaxcam.homography.pyramid import MIN_IMAGE_SIDE
from jaxcam.homography.steps import Estimate, Params
from jaxcam.registry import Model
from jaxcam.serving import ServingFunction, create_sample_pair


def build_serving_function(
    model: Model, *, size: tuple[int, int] = (640, 360), dtype: str = "float32"
) -> ServingFunction:
    check_network_dtype(dtype)
    if min(size) < MIN_IMAGE_SIDE:
        raise JaxcamError(f"size must be at least {MIN_IMAGE_SIDE} on each side, got {size}")
    network = build_model(model.config, dtype)

    def align_pairs(params: Params, a: Array, b: Array) -> dict[str, Array]:
        estimate: Estimate = network.apply(params, a, b)  # pyrefly: ignore
        # Deserializing a named tuple would require its class.
        return estimate._asdict()

    return ServingFunction(align_pairs, create_sample_pair(size))
