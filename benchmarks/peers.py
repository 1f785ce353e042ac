"""Reference implementations of the kernels in PyTorch, OpenCV and plain XLA.

Each builder takes a workload's arguments and converts them outside the timed call: to its library's
device, layout and sampling grids. It returns a `Peer`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import jax
import numpy as np
import torch
from jax import lax
from torch.nn import functional
from torchvision.ops import deform_conv2d

from jaxcam.profiling.kernels import MESH_STEP

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


class Peer(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    convert_result: Callable[[Any], Any] = lambda result: result
    """Converts the result, as NumPy arrays, to jaxcam's layout."""
    convert_gradients: Callable[..., Sequence[np.ndarray]] | None = None


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(DEVICE)


def _to_channels_first(images: np.ndarray) -> torch.Tensor:
    return _to_tensor(np.moveaxis(images, -1, -3))


def _to_channels_last(array: np.ndarray) -> np.ndarray:
    return np.moveaxis(array, 1, -1)


def _build_pixel_grid(images: np.ndarray) -> np.ndarray:
    return np.dstack([*np.indices(images.shape[1:3], np.float32)[::-1]])


def compute_flow_points(images: np.ndarray, flows: np.ndarray) -> np.ndarray:
    return flows + _build_pixel_grid(images)


def compute_homography_points(images: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    inverses = np.linalg.inv(matrices.astype(float))
    return np.stack(
        [cv2.perspectiveTransform(_build_pixel_grid(images), inverse) for inverse in inverses]
    )


def compute_mesh_points(images: np.ndarray, meshes: np.ndarray) -> np.ndarray:
    shape = [MESH_STEP * (nodes - 1) + 1 for nodes in meshes.shape[1:3]]
    dense = functional.interpolate(
        _to_channels_first(meshes), shape, mode="bilinear", align_corners=True
    )
    return _to_channels_last(dense.cpu().numpy())[:, : images.shape[1], : images.shape[2]].copy()


def build_grid_sample(images: np.ndarray, xy: np.ndarray, mode: str = "bilinear") -> Peer:
    scale = 2 / (np.array(images.shape[2:0:-1], np.float32) - 1)

    def sample_grid(images: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return functional.grid_sample(images, grid, mode, "border", align_corners=True)

    def convert_gradients(
        image_gradient: np.ndarray, grid_gradient: np.ndarray
    ) -> list[np.ndarray]:
        return [_to_channels_last(image_gradient), grid_gradient * scale]

    return Peer(
        sample_grid,
        (_to_channels_first(images), _to_tensor(xy * scale - 1)),
        _to_channels_last,
        convert_gradients,
    )


def build_opencv_remap(images: np.ndarray, xy: np.ndarray, method: int = cv2.INTER_LINEAR) -> Peer:
    def warp_images(images: np.ndarray, xy: np.ndarray) -> list[np.ndarray]:
        pairs = zip(images, xy, strict=True)
        return [
            cv2.remap(a, points, None, method, None, cv2.BORDER_REPLICATE) for a, points in pairs
        ]  # pyrefly: ignore

    return Peer(warp_images, (images, xy), np.stack)


def build_opencv_homography(images: np.ndarray, matrices: np.ndarray) -> Peer:
    def warp_images(images: np.ndarray, matrices: np.ndarray) -> list[np.ndarray]:
        return [
            cv2.warpPerspective(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
            for image, matrix in zip(images, matrices, strict=True)
        ]

    return Peer(warp_images, (images, matrices), np.stack)


def build_deform_conv(
    x: np.ndarray, offsets: np.ndarray, gates: np.ndarray, kernel: np.ndarray
) -> Peer:
    def run_convolution(*tensors: torch.Tensor) -> torch.Tensor:
        x, offsets_yx, gates, kernel = tensors
        return deform_conv2d(x, offsets_yx, kernel, padding=1, mask=gates)

    def convert_gradients(*gradients: np.ndarray) -> list[np.ndarray]:
        x_gradient, offset_gradient, gate_gradient = map(_to_channels_last, gradients[:3])
        offset_gradient = offset_gradient.reshape(offsets.shape)[..., ::-1]
        return [
            x_gradient,
            offset_gradient,
            gate_gradient.reshape(gates.shape),
            gradients[3].transpose(2, 3, 1, 0),
        ]

    maps = (
        _to_channels_first(array.reshape(*x.shape[:3], -1))
        for array in (x, offsets[..., ::-1], gates)
    )
    arguments = *maps, _to_tensor(kernel.transpose(3, 2, 0, 1))
    return Peer(run_convolution, arguments, _to_channels_last, convert_gradients)


def _compute_census_bits(images: torch.Tensor) -> torch.Tensor:
    """Converts [B, 3, H, W] to booleans [B, 24, H, W]."""
    batch, channels, height, width = images.shape
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    patches = functional.unfold(padded, 3).view(batch, channels, 9, height, width)
    bits = patches >= images[:, :, None]
    return torch.cat([bits[:, :, :4], bits[:, :, 5:]], dim=2).flatten(1, 2)


def build_census_transform(images: np.ndarray) -> Peer:
    def pack_bits(bits: np.ndarray) -> np.ndarray:
        return _to_channels_last(bits) @ (1 << np.arange(24))[:, None]

    return Peer(_compute_census_bits, (_to_channels_first(images),), pack_bits)


def compute_census_distances(query: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Returns Hamming distances [B, N * 49, H, W] to a 7 x 7 window in each of N sources."""
    batch, count, _, height, width = sources.shape
    source_bits = _compute_census_bits(sources.flatten(0, 1)).to(torch.uint8)
    padded = functional.pad(source_bits, (3, 3, 3, 3), mode="replicate")
    # These are uint8 views. `functional.unfold` would copy every window as floats.
    windows = padded.unfold(2, height, 1).unfold(3, width, 1).unflatten(0, (batch, count))
    query_bits = _compute_census_bits(query).to(torch.uint8)[:, None, :, None, None]
    return (windows ^ query_bits).sum(dim=2, dtype=torch.uint8).flatten(1, 3)


def build_census_match(query: np.ndarray, sources: np.ndarray) -> Peer:
    """It breaks ties differently, so only distances are compared."""

    def find_minimum(query: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        return compute_census_distances(query, sources).min(dim=1)

    return Peer(
        find_minimum,
        (_to_channels_first(query), _to_channels_first(sources)),
        lambda minimum: minimum[0],
    )


def build_conv3d(x: np.ndarray, kernel: np.ndarray, stride: int = 1, dilation: int = 1) -> Peer:
    def run_convolution(x: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
        return functional.conv3d(x, kernel, None, (1, stride, stride), dilation, dilation)

    def convert_gradients(x_gradient: np.ndarray, kernel_gradient: np.ndarray) -> list[np.ndarray]:
        return [_to_channels_last(x_gradient), kernel_gradient.transpose(2, 3, 4, 1, 0)]

    # Both stay channels last in memory.
    weights = _to_tensor(np.moveaxis(kernel, -1, 0))
    arguments = _to_tensor(x).movedim(-1, 1), weights.movedim(-1, 1)
    return Peer(run_convolution, arguments, _to_channels_last, convert_gradients)


def build_xla_conv3d(x: np.ndarray, kernel: np.ndarray, stride: int = 1, dilation: int = 1) -> Peer:
    def run_convolution(x: jax.Array, kernel: jax.Array) -> jax.Array:
        window = (1, stride, stride), [(dilation, dilation)] * 3, None, (dilation,) * 3
        return lax.conv_general_dilated(x, kernel, *window, ("NDHWC", "DHWIO", "NDHWC"))

    return Peer(jax.jit(run_convolution), jax.device_put((x, kernel)))


def build_lstm(x: np.ndarray, inputs: np.ndarray, hidden: np.ndarray, bias: np.ndarray) -> Peer:
    layer = torch.nn.LSTM(x.shape[-1], hidden.shape[1], batch_first=True, bidirectional=True)
    weights = {}
    for direction, suffix in enumerate(("_l0", "_l0_reverse")):
        values = inputs[direction].T, hidden[direction].T, bias[direction], 0 * bias[direction]
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        weights |= {name + suffix: _to_tensor(w) for name, w in zip(names, values, strict=True)}
    layer.load_state_dict(weights)
    layer.to(DEVICE).eval().requires_grad_(False)
    return Peer(lambda x: layer(x)[0], (_to_tensor(x),))


def add_gradients(peer: Peer) -> Peer:
    """Differentiates half the result's sum of squares, as in `jaxcam.profiling.workload`."""

    def compute_gradients(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(peer.function(*tensors).square().sum() / 2, tensors)

    convert: Any = peer.convert_gradients
    tensors = [tensor.requires_grad_() for tensor in peer.arguments]
    return Peer(compute_gradients, tensors, lambda gradients: convert(*gradients))


def as_call(peer: Peer) -> Callable[[], Any]:
    """Returns a function that runs `peer` and waits for the device."""

    def run_peer() -> object:
        result = peer.function(*peer.arguments)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    return run_peer


def to_numpy(result: Any) -> Any:  # noqa: ANN401
    if isinstance(result, tuple | list):
        return [to_numpy(part) for part in result]
    return result.detach().cpu().numpy() if isinstance(result, torch.Tensor) else np.asarray(result)
