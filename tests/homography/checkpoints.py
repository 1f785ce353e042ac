"""Writes a small checkpoint with the authors' keys and `torch.save`'s formats, without PyTorch."""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from types import ModuleType
from unittest import mock

import numpy as np

SHAPE_HW, CHANNELS, WINDOW = (32, 48), 16, 2
DEPTHS, HEADS = (1, 1, 2), (1, 2, 4)
"""From the finest level, as in the authors' settings."""
BASIS_SCALES = np.array([1, 1, 0.96, 1, -1, 1, 1, 0.95])


class RandomStateDict(OrderedDict):
    """`RandomState` has a frozen stream, on which the recorded outputs depend."""

    rng = None

    def add_tensor(self, key, shape, mean=0.0, std=0.1):
        self[key] = np.float32(self.rng.normal(mean, std, shape))

    def add_layer(self, key, *shape, has_bias=True):
        self.add_tensor(f"{key}.weight", shape, std=np.sqrt(2 / np.prod(shape[1:])))
        if has_bias:
            self.add_tensor(f"{key}.bias", shape[0])

    def add_norm(self, key, channels, has_statistics=False, mean_bias=0):
        self.add_tensor(f"{key}.weight", channels, mean=1)
        self.add_tensor(f"{key}.bias", channels, mean=mean_bias)
        if has_statistics:
            self.add_tensor(f"{key}.running_mean", channels)
            self.add_tensor(f"{key}.running_var", channels, mean=1)
            self[f"{key}.num_batches_tracked"] = np.array(7, np.int64)

    def add_mlp(self, key, channels):
        self.add_layer(f"{key}.fc1", 3 * channels, channels)
        self.add_layer(f"{key}.fc2", channels, 3 * channels)


def compute_bases():
    y, x = np.indices(SHAPE_HW, float).reshape(2, -1)
    one, zero = np.ones_like(x), np.zeros_like(x)
    fields = [(x, zero), (y, zero), (one, zero), (zero, x), (zero, y), (zero, one)]
    fields += [(x * x, x * y), (x * y, y * y)]
    q, r = np.linalg.qr(np.reshape(fields, (8, -1)).T)
    return np.float32(-q * np.sign(np.diag(r)) / abs(q).max(axis=0) * BASIS_SCALES).T[None]


def build_network_state():
    state = RandomStateDict({"h_net.basis": compute_bases()})
    state.rng = np.random.RandomState(0)
    for i, (inputs, outputs) in enumerate([(1, 4), (4, 8), (8, 1)]):
        state.add_layer(f"fea_extra.{3 * i}", outputs, inputs, 3, 3, has_bias=False)
        state.add_norm(f"fea_extra.{3 * i + 1}", outputs, has_statistics=True, mean_bias=i)
    for level in range(3):
        channels, key = CHANNELS // 8 * 2**level, f"h_net.feature_pyramid_extractor.convs.{level}"
        state.add_layer(f"{key}.0", channels, channels // 2, 3, 3)
        state.add_layer(f"{key}.2", channels, channels, 3, 3)
        add_encoder(state, level)
        add_decoder(state, f"h_net.blocks_token_only.{level}")
    state.add_tensor("h_net.query_token", (1, 8, CHANNELS), std=1)
    state.add_norm("h_net.norm", CHANNELS)
    state.add_layer("h_net.head1", CHANNELS, CHANNELS)
    state.add_tensor("h_net.head2.weight", (1, CHANNELS), std=0.03)
    state.add_tensor("h_net.head2.bias", 1, std=0.03)
    for key, shape in {"0": (64, 1, 3, 3), "2": (32, 32, 3, 3), "4": (1, 32, 3, 3)}.items():
        state.add_tensor(f"mask_pred.{key}.weight", shape, std=0.07)
    for i, side in enumerate((1, 3, 3, 1)):
        state.add_layer(f"mask_pred.1.aspp.{i}", 8, 64, side, side)
    return OrderedDict(state)


def add_encoder(state, level):
    layers = ([False] * DEPTHS[level] + [True]) * (3 - level)
    channels = CHANNELS // 4 * 2**level
    for index, is_merge in enumerate(layers[:-1]):
        key = f"h_net.encoder_layers.{level}.layer.{index}"
        if is_merge:
            state.add_layer(f"{key}.conv1", 2 * channels, channels, 3, 3, has_bias=False)
            channels *= 2
            state.add_layer(f"{key}.conv2", channels, channels, 3, 3, has_bias=False)
        else:
            table_shape = (2 * WINDOW - 1) ** 2, HEADS[level]
            state.add_tensor(f"{key}.attn.relative_position_bias_table", table_shape, std=1)
            state.add_layer(f"{key}.attn.qkv", 3 * channels, channels)
            state.add_layer(f"{key}.attn.proj", channels, channels)
            state.add_mlp(f"{key}.mlp", channels)
        for i in (1, 2):
            state.add_norm(f"{key}.norm{i}", channels, has_statistics=is_merge)


def add_decoder(state, key):
    for name in ("q", "k", "v", "proj"):
        state.add_layer(f"{key}.attn.{name}", CHANNELS, CHANNELS)
    for i in (1, 2):
        state.add_mlp(f"{key}.mlp{i}", CHANNELS)
        state.add_tensor(f"{key}.gamma_{i}", CHANNELS, mean=1)
    for i in (1, 2, 3):
        state.add_norm(f"{key}.norm{i}", CHANNELS)


def build_critic_state():
    state = RandomStateDict()
    state.rng = np.random.RandomState(1)
    for i in range(5):
        state.add_layer(f"cls_head.{3 * i}", 4 * 2**i, 2 * 2**i, 3, 3, has_bias=False)
        state.add_norm(f"cls_head.{3 * i + 1}", 4 * 2**i, has_statistics=True)
    state.add_layer("conv_last", 1, 64, 1, 1, has_bias=False)
    return OrderedDict(state)


def build_images(shape_hw=SHAPE_HW):
    """Returns two RGB images of random sinusoids, the second shifted by (1.5, -1) pixels."""
    frequency_x, frequency_y, phase = np.random.RandomState(2).normal(0, 0.4, (3, 3, 20))
    y, x = np.indices(shape_hw)[..., None, None]
    images = [
        np.sin(frequency_x * (x - dx) + frequency_y * (y - dy) + 10 * phase).sum(axis=-1)
        for dx, dy in ((0, 0), (1.5, -1))
    ]
    return np.clip(110 + 15 * np.array(images), 0, 255).astype(np.uint8)


def encode_checkpoint(content, is_legacy=False):
    """Each array becomes a transposed view into its storage, at an offset of one element."""
    modules = {name: ModuleType(name) for name in ("torch", "torch._utils")}
    storages = {}

    def declare_global(module, name):
        return vars(modules[module]).setdefault(name, type(name, (), {"__module__": module}))

    class TensorPickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            storage = np.concatenate([np.zeros(1, value.dtype), value.ravel("F")])
            strides = tuple(int(np.prod(value.shape[:axis])) for axis in range(value.ndim))
            arguments = memoryview(storage), 1, value.shape, strides, False, OrderedDict()
            return declare_global("torch._utils", "_rebuild_tensor_v2"), arguments

        def persistent_id(self, value):
            if not isinstance(value, memoryview):
                return None
            storages[key := str(len(storages))] = value
            name = {"f": "FloatStorage", "l": "LongStorage"}[value.format]
            return "storage", declare_global("torch", name), key, "cuda:0", len(value)

    with mock.patch.dict(sys.modules, modules):
        TensorPickler(pickled := io.BytesIO(), protocol=2).dump(content)
    if is_legacy:
        header = 0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}
        parts = [*(pickle.dumps(item, 2) for item in header), pickled.getvalue()]
        parts.append(pickle.dumps(list(storages), 2))
        parts += [len(view).to_bytes(8, "little") + view.tobytes() for view in storages.values()]
        return b"".join(parts)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/version", "3\n")
        for key, view in storages.items():
            archive.writestr(f"archive/data/{key}", view.tobytes())
    return file.getvalue()


def build_checkpoint():
    """Returns what the authors' training code saves in its second phase, on a GPU."""
    states = {"HNet_state_dict": build_network_state(), "DNet_state_dict": build_critic_state()}
    return {
        name: OrderedDict((f"module.{key}", value) for key, value in state.items())
        for name, state in states.items()
    } | {"step": 10, "best_val_score": np.float64(0.4)}
