"""`jaxcam.interpolation.paper` and its training step in PyTorch, on the same parameters.

It is tuned as a PyTorch user would: channels last, autocast, cuDNN autotuning and fused Adam.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import deform_conv2d

from benchmarks import kernels, peers
from jaxcam.training.config import Config

Parameters = dict[str, Any]

_TAP_COUNT = 9
_MATCH_RADIUS = 3


class TwinTrainer:
    def __init__(self, parameters: Parameters, frames: np.ndarray, config: Config) -> None:
        """`frames` is uint8 `[N, 3, H, W, 3]`: both inputs, then the true middle frame."""
        kernels.configure_torch()
        self._config, self._tensors = config, []
        self._parameters = self._convert_parameters(parameters)
        self._frames = torch.tensor(frames, device=peers.DEVICE)
        rate = config.optimizer.learning_rate / (config.optimizer.warmup_steps + 1)
        self._optimizer = torch.optim.Adam(self._tensors, rate, fused=True)

    def run_step(self) -> dict[str, float]:
        a, b, truth = (frame.movedim(-1, 1) / 255 for frame in self._frames.unbind(1))
        with torch.autocast(peers.DEVICE, torch.bfloat16, self._config.dtype == "bfloat16"):
            output = _interpolate_frames(self._parameters, a, b)
        texture_loss = self._config.task["tcl_alpha"] * _compute_texture_loss(output, a, b)
        loss = (output - truth).abs().mean() + texture_loss
        self._optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([tensor.grad for tensor in self._tensors])
        self._optimizer.step()
        return {"loss": loss.item(), "tcl": texture_loss.item(), "gradient_norm": norm.item()}

    def _convert_parameters(self, tree: Parameters, *, in_deform: bool = False) -> Parameters:
        converted = {}
        for name, value in tree.items():
            if isinstance(value, dict):
                if in_deform:
                    value = {key: _reorder_offset_channels(array) for key, array in value.items()}
                is_deform = name.startswith("Deform")
                converted[name] = self._convert_parameters(value, in_deform=is_deform)
                continue
            tensor = torch.tensor(value, device=peers.DEVICE)
            if tensor.ndim == 4:
                tensor = tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
            converted[name] = tensor.requires_grad_()
            self._tensors.append(tensor)
        return converted


def _reorder_offset_channels(array: np.ndarray) -> np.ndarray:
    """From (x, y, gate) per tap to torchvision's layout: all (y, x) pairs, then all gates."""
    channels = np.arange(array.shape[-1]).reshape(-1, 3)
    return array[..., np.concatenate([channels[:, 1::-1].ravel(), channels[:, 2]])]


def _apply_conv(layer: Parameters, *inputs: Tensor, stride: int = 1) -> Tensor:
    x = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]
    padding = layer["kernel"].shape[-1] // 2
    return functional.conv2d(x, layer["kernel"], layer["bias"], stride, padding)


def _apply_activation(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.1)


def _upsample_bilinear(x: Tensor) -> Tensor:
    # Autocast would promote the result to float32.
    with torch.autocast(peers.DEVICE, enabled=False):
        return functional.interpolate(x, scale_factor=2, mode="bilinear")


def _apply_blocks(layers: Parameters, x: Tensor) -> Tensor:
    for index in range(0, len(layers), 2):
        hidden = _apply_conv(layers[f"Conv_{index + 1}"], x).relu()
        x = x + _apply_conv(layers[f"Conv_{index}"], hidden)
    return x


def _encode_frame(layers: Parameters, x: Tensor) -> list[Tensor]:
    for index, stride in enumerate((1, 2, 1, 1)):
        x = _apply_activation(_apply_conv(layers[f"Conv_{index}"], x, stride=stride))
    pyramid = [_apply_activation(_apply_blocks(layers["Blocks_0"], x))]
    for level in (1, 2):
        x = _apply_activation(_apply_conv(layers[f"Conv_{level + 3}"], pyramid[-1], stride=2))
        pyramid.append(_apply_blocks(layers[f"Blocks_{level}"], x))
    return pyramid


def _deform_features(layers: Parameters, value: Tensor, offset_features: Tensor) -> Tensor:
    predicted = _apply_conv(layers["Conv_0"], offset_features)
    offsets, gates = predicted.tensor_split([predicted.shape[1] * 2 // 3], 1)
    kernel, bias = layers["kernel"], layers["bias"]
    result = deform_conv2d(value, offsets, kernel, bias, padding=1, mask=gates.sigmoid())
    return result.contiguous(memory_format=torch.channels_last)


def _align_pyramids(
    layers: Parameters, moving: list[Tensor], other: list[Tensor]
) -> tuple[Tensor, Tensor]:
    def apply_unit(
        index: int, value: Tensor, inputs: list[Tensor], guides: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        unit = layers[f"Unit_{index}"]
        hidden = _apply_activation(_apply_conv(unit["Conv_1"], *inputs))
        offsets = _apply_activation(_apply_conv(unit["Conv_0"], hidden, *guides))
        if guides:
            offsets = _apply_activation(_apply_conv(unit["Conv_2"], offsets))
        return _deform_features(unit["Deform_0"], value, offsets), offsets

    a, offsets_a = apply_unit(0, moving[2], [moving[2], other[2]], [])
    a, offsets_a = _upsample_bilinear(_apply_activation(a)), 2 * _upsample_bilinear(offsets_a)
    b, offsets_b = apply_unit(1, a, [a, other[1]], [offsets_a])
    c, offsets_c = apply_unit(2, moving[1], [moving[1], b, other[1]], [offsets_b, offsets_a])
    b, c, offsets_c = (
        _upsample_bilinear(b),
        _upsample_bilinear(c),
        2 * _upsample_bilinear(offsets_c),
    )
    d, offsets_d = apply_unit(3, b, [b, other[0]], [offsets_c])
    e, offsets_e = apply_unit(4, c, [c, d, other[0]], [offsets_d, offsets_c])
    guides = [offsets_e, offsets_d, offsets_c]
    f, _ = apply_unit(5, moving[0], [moving[0], d, e, other[0]], guides)
    g, offsets = apply_unit(6, _apply_conv(layers["Conv_0"], f, d, e), [f, d, e, other[0]], [])
    return _apply_activation(g), offsets


def _realign_features(layers: Parameters, moving: Tensor, other: Tensor, offsets: Tensor) -> Tensor:
    hidden = _apply_activation(_apply_conv(layers["Conv_1"], moving, other))
    hidden, offsets = _apply_activation(_apply_conv(layers["Conv_0"], hidden)), offsets / 2
    gated = offsets * _apply_conv(layers["Conv_2"], hidden, offsets).sigmoid()
    features = _apply_blocks(layers["Blocks_0"], _apply_conv(layers["Conv_3"], hidden, gated))
    return _apply_activation(_deform_features(layers["Deform_0"], moving, features))


def _interpolate_frames(layers: Parameters, a: Tensor, b: Tensor) -> Tensor:
    pyramid_a, pyramid_b = (_encode_frame(layers["encoder"], frame) for frame in (a, b))
    from_a, offsets_a = _align_pyramids(layers["alignment"], pyramid_a, pyramid_b)
    from_b, offsets_b = _align_pyramids(layers["alignment"], pyramid_b, pyramid_a)
    from_a, from_b = (
        _realign_features(layers["second_alignment"], from_a, from_b, offsets_a),
        _realign_features(layers["second_alignment"], from_b, from_a, offsets_b),
    )
    attention = _apply_conv(layers["fusion"], from_a, from_b).sigmoid()
    x = _apply_blocks(layers["reconstruction"], from_b + attention * (from_a - from_b))
    x = _apply_activation(functional.pixel_shuffle(_apply_conv(layers["Conv_1"], x), 2))
    return (a + b) / 2 + _apply_conv(
        layers["Conv_2"], _apply_activation(_apply_conv(layers["Conv_0"], x))
    )


def _compute_texture_loss(output: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The mean L1 distance from each 3x3 patch of `output` to its census match in `a` or `b`."""
    count, channels, height, width = output.shape
    side, sources = 2 * _MATCH_RADIUS + 1, torch.stack([a, b], 1)
    source, dy, dx = torch.tensor(np.indices((2, side, side)).reshape(3, -1), device=a.device)
    dy, dx = dy - _MATCH_RADIUS, dx - _MATCH_RADIUS
    # Ties go to the shortest offset.
    lengths = (dy**2 + dx**2).to(torch.int16)[:, None, None]
    distances = peers.compute_census_distances(output.detach(), sources).to(torch.int16)
    best = (distances * (2 * _MATCH_RADIUS**2 + 1) + lengths).argmin(1)
    rows = (torch.arange(height, device=a.device)[:, None] + dy[best]).clamp(0, height - 1)
    columns = (torch.arange(width, device=a.device) + dx[best]).clamp(0, width - 1)
    indices = ((source[best] * height + rows) * width + columns).view(count, 1, -1)

    def extract_patches(images: Tensor) -> Tensor:
        return functional.unfold(functional.pad(images, (1, 1, 1, 1), "replicate"), 3)

    candidates = torch.cat([extract_patches(a), extract_patches(b)], 2)
    targets = candidates.gather(2, indices.expand(-1, channels * _TAP_COUNT, -1))
    return (extract_patches(output) - targets).abs().mean()
