"""Converts checkpoints of the authors' HomoGAN (megvii-research/HomoGAN) to jaxcam weights."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxcam.config import parse_config
from jaxcam.errors import JaxcamError
from jaxcam.homography.bases import evaluate_bases
from jaxcam.homography.config import LEVEL_STRIDES, MAX_SIDE, ModelConfig, ShapeHW
from jaxcam.homography.network import Critic, HomoGAN
from jaxcam.io.outputs import wrap_write_errors, write_atomically
from jaxcam.io.torch_checkpoints import read_torch_checkpoint
from jaxcam.io.weights import Weights, encode_weights
from jaxcam.registry import check_variables

_CRITIC_LAYER_COUNT = 5
_BASIS_TOLERANCE = 0.01
_BASIS_SAMPLE_COUNT = 257

Entries = Iterator[tuple[str, np.ndarray]]
"""Arrays by their path in the Flax variables, separated by slashes."""


def convert_homogan_checkpoint(
    source: str | Path, target: str | Path, *, force: bool = False
) -> None:
    """Writes weights that `jaxcam.load` and `--weights` open. PyTorch is not required.

    Args:
        source: A `.pth` file of the authors' training code, or the network's state dict alone.
            Nothing in it is executed.
        target: The `.safetensors` file to write.
        force: Replaces an existing `target`.
    """
    source, target = Path(source), Path(target)
    with write_atomically(target, force=force, inputs=[source]) as temporary_path:
        weights = _convert_checkpoint(read_torch_checkpoint(source), source)
        with wrap_write_errors(target):
            temporary_path.write_bytes(encode_weights(weights))


class _StateDict:
    """One PyTorch module's tensors, and their conversion to Flax's layouts."""

    def __init__(self, tensors: object, source: Path) -> None:
        items = tensors.items() if isinstance(tensors, dict) else ()
        # `DataParallel` adds the prefix.
        self._tensors = {str(key).removeprefix("module."): value for key, value in items}
        self.source = source

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def get_array(self, key: str, rank: int) -> np.ndarray:
        array = self._tensors.get(key)
        if not isinstance(array, np.ndarray):
            raise JaxcamError(f"{self.source} is not a HomoGAN checkpoint: it has no tensor {key}")
        # Zero strides would let a small file describe a huge tensor.
        is_broadcast = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
        is_numeric = np.can_cast(array.dtype, np.float32, "same_kind")
        if array.ndim != rank or not array.size or is_broadcast or not is_numeric:
            raise JaxcamError(
                f"{self.source}: expected {key} to be a dense, real tensor of rank {rank}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        # `check_variables` reports the resulting infinities.
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(np.float32)

    def convert_dense(self, key: str, path: str) -> Entries:
        yield f"params/{path}/kernel", self.get_array(f"{key}.weight", 2).T
        yield f"params/{path}/bias", self.get_array(f"{key}.bias", 1)

    def convert_conv(self, key: str, path: str) -> Entries:
        yield f"params/{path}/kernel", self.get_array(f"{key}.weight", 4).transpose(2, 3, 1, 0)
        if f"{key}.bias" in self:
            yield f"params/{path}/bias", self.get_array(f"{key}.bias", 1)

    def convert_norm(self, key: str, path: str) -> Entries:
        yield f"params/{path}/scale", self.get_array(f"{key}.weight", 1)
        yield f"params/{path}/bias", self.get_array(f"{key}.bias", 1)

    def convert_batch_norm(self, key: str, path: str) -> Entries:
        yield from self.convert_norm(key, path)
        for name in ("mean", "var"):
            yield f"batch_stats/{path}/{name}", self.get_array(f"{key}.running_{name}", 1)

    def convert_mlp(self, key: str, path: str, first_index: int) -> Entries:
        yield from self.convert_dense(f"{key}.fc1", f"{path}/Dense_{first_index}")
        yield from self.convert_dense(f"{key}.fc2", f"{path}/Dense_{first_index + 1}")


def _convert_checkpoint(checkpoint: object, source: Path) -> Weights:
    tables: dict[str, Any] = checkpoint if isinstance(checkpoint, dict) else {}
    network = _StateDict(tables.get("HNet_state_dict", tables.get("state_dict", tables)), source)
    critic = _StateDict(tables.get("DNet_state_dict"), source)
    config = _infer_config(network)
    entries = [*_convert_convolutional_modules(network), *_convert_transformer(network, config)]
    variables = unflatten_dict(dict(entries), "/") | {"turns": {"taken": np.zeros((), np.int32)}}
    if "conv_last.weight" in critic:
        config = replace(config, critic_channels=len(critic.get_array("cls_head.0.weight", 4)))
        variables["params"] |= unflatten_dict(dict(_convert_critic(critic)), "/")["params"]
    else:
        # The first training phase has no critic. The second starts from a random one.
        pairs = np.zeros((1, *[2**_CRITIC_LAYER_COUNT] * 2, 2), np.float32)
        initial = jax.jit(Critic(config).init)(jax.random.key(0), pairs)
        variables["params"]["critic"] = jax.device_get(initial["params"])
    check_variables(variables, HomoGAN(config).init_variables, source)
    return Weights("homography", asdict(config), variables)


def _list_encoder_layers(network: _StateDict, level: int) -> list[tuple[str, bool]]:
    """Returns the key of each layer of `level`, and whether it is a merge or a Swin block."""
    # The authors number the levels from the finest.
    keys = (f"h_net.encoder_layers.{2 - level}.layer.{index}" for index in count())
    present = takewhile(lambda key: f"{key}.norm1.weight" in network, keys)
    return [(key, f"{key}.conv1.weight" in network) for key in present]


def _infer_config(network: _StateDict) -> ModelConfig:
    """The checkpoint does not store its settings, but its shapes determine them."""
    channels = network.get_array("h_net.query_token", 3).shape[-1]
    tables = [
        network.get_array(f"h_net.encoder_layers.{i}.layer.0.attn.relative_position_bias_table", 2)
        for i in (2, 1, 0)
    ]
    window, heads = (math.isqrt(len(tables[0])) + 1) // 2, [table.shape[1] for table in tables]
    runs_by_level = (
        groupby(is_merge for _, is_merge in _list_encoder_layers(network, level))
        for level in range(len(LEVEL_STRIDES))
    )
    (height, width), basis_scales = _fit_stored_bases(network, LEVEL_STRIDES[0] * window)
    table = {
        "height": height,
        "width": width,
        "channels": channels,
        "window": window,
        "depths": [
            [len(list(run)) for is_merge, run in runs if not is_merge] for runs in runs_by_level
        ],
        "heads": heads,
        "decoder_heads": [heads[0], heads[0], heads[1]],
        "authors_conventions": True,
        "basis_scales": basis_scales,
    }
    try:
        return parse_config(ModelConfig, table, "model.")
    except JaxcamError as error:
        raise JaxcamError(f"{network.source} has an unsupported network: {error}") from error


def _fit_stored_bases(network: _StateDict, multiple: int) -> tuple[ShapeHW, list[float]]:
    """Returns the input size of the stored flow bases, and the scale of each relative to ours.

    The authors' float32 QR factorization has an error of several percent in its first eight
    elements. It differs between machines, and it rescales a basis whose peak is among them.
    """
    basis = network.get_array("h_net.basis", 3)[0]
    pixel_count = basis.shape[1] // 2
    indices = np.linspace(pixel_count - 1, 0, _BASIS_SAMPLE_COUNT, endpoint=False).astype(int)
    indices = indices[indices >= len(basis)]
    for width in range(multiple, MAX_SIDE + 1, multiple):
        height = pixel_count // width
        if basis.shape == (8, 2 * height * width) and height % multiple == 0 and height <= MAX_SIDE:
            xy = np.column_stack([indices % width, indices // width])
            exact = evaluate_bases(xy, (height, width)).astype(np.float64)
            stored = basis.reshape(8, 2, -1)[..., indices].T
            with np.errstate(invalid="ignore"):
                scales = (stored * exact).sum(axis=(0, 1)) / (exact**2).sum(axis=(0, 1))
                if (abs(stored - scales * exact) < _BASIS_TOLERANCE * abs(scales)).all():
                    return (height, width), scales.tolist()
    raise JaxcamError(
        f"{network.source}: h_net.basis, of shape {basis.shape}, differs from HomoGAN's flow bases "
        f"at every input size that is a multiple of {multiple}"
    )


def _convert_convolutional_modules(network: _StateDict) -> Entries:
    for i in range(3):
        yield from network.convert_conv(f"fea_extra.{3 * i}", f"projector/Conv_{i}")
        yield from network.convert_batch_norm(f"fea_extra.{3 * i + 1}", f"projector/BatchNorm_{i}")
        # The pyramid creates the second convolution of each stage before the first.
        key = f"h_net.feature_pyramid_extractor.convs.{i}"
        yield from network.convert_conv(f"{key}.0", f"pyramid/Conv_{2 * i + 1}")
        yield from network.convert_conv(f"{key}.2", f"pyramid/Conv_{2 * i}")
    grouped_kernel = network.get_array("mask_pred.0.weight", 4).transpose(2, 3, 1, 0)
    for i, kernel in enumerate(np.array_split(grouped_kernel, 2, axis=-1)):
        yield f"params/masker/Conv_{i}/kernel", kernel
    for i, key in enumerate(["1.aspp.0", "1.aspp.1", "1.aspp.2", "1.aspp.3", "2", "4"], start=2):
        yield from network.convert_conv(f"mask_pred.{key}", f"masker/Conv_{i}")


def _convert_transformer(network: _StateDict, config: ModelConfig) -> Entries:
    yield "params/transformer/tokens", network.get_array("h_net.query_token", 3)
    yield from network.convert_norm("h_net.norm", "transformer/LayerNorm_0")
    for i in range(2):
        yield from network.convert_dense(f"h_net.head{i + 1}", f"transformer/_Head_0/Dense_{i}")
    for level in range(len(LEVEL_STRIDES)):
        layers, path = _list_encoder_layers(network, level), f"transformer/_Encoder_{level}"
        for i, key in enumerate(key for key, is_merge in layers if not is_merge):
            yield from _convert_swin_block(network, key, f"{path}/SwinBlock_{i}", config.window)
        for i, key in enumerate(key for key, is_merge in layers if is_merge):
            for j in range(2):
                yield from network.convert_conv(f"{key}.conv{j + 1}", f"{path}/Conv_{2 * i + j}")
                yield from network.convert_batch_norm(
                    f"{key}.norm{j + 1}", f"{path}/BatchNorm_{2 * i + j}"
                )
        key = f"h_net.blocks_token_only.{2 - level}"
        yield from _convert_decoder(network, key, f"transformer/Decoder_{level}")


def _convert_swin_block(network: _StateDict, key: str, path: str, window: int) -> Entries:
    table, side = network.get_array(f"{key}.attn.relative_position_bias_table", 2), 2 * window - 1
    # `check_variables` reports a table of another size.
    yield f"params/{path}/bias", table.reshape(side, side, -1) if len(table) == side**2 else table
    for i, name in enumerate(("qkv", "proj")):
        yield from network.convert_norm(f"{key}.norm{i + 1}", f"{path}/LayerNorm_{i}")
        yield from network.convert_dense(f"{key}.attn.{name}", f"{path}/Dense_{i}")
    yield from network.convert_mlp(f"{key}.mlp", path, 2)


def _convert_decoder(network: _StateDict, key: str, path: str) -> Entries:
    gains = [network.get_array(f"{key}.gamma_{i}", 1) for i in (1, 2)]
    if gains[0].shape == gains[1].shape:
        yield f"params/{path}/gains", np.stack(gains)[:, None, None]
    for i in range(3):
        yield from network.convert_norm(f"{key}.norm{i + 1}", f"{path}/LayerNorm_{i}")
    for i, name in enumerate(("q", "k", "v", "proj")):
        yield from network.convert_dense(f"{key}.attn.{name}", f"{path}/Dense_{i}")
    yield from network.convert_mlp(f"{key}.mlp1", path, 4)
    yield from network.convert_mlp(f"{key}.mlp2", path, 6)


def _convert_critic(critic: _StateDict) -> Entries:
    for i in range(_CRITIC_LAYER_COUNT):
        yield from critic.convert_conv(f"cls_head.{3 * i}", f"critic/Conv_{i}")
        yield from critic.convert_norm(f"cls_head.{3 * i + 1}", f"critic/LayerNorm_{i}")
    yield from critic.convert_conv("conv_last", f"critic/Conv_{_CRITIC_LAYER_COUNT}")
