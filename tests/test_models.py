import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxcam import JaxcamError, load, save_model, smooth_lens
from jaxcam.io.weights import Weights, encode_weights, read_weights
from jaxcam.registry import WEIGHTS_DIRECTORY, get_system_spec, register_system

pytestmark = pytest.mark.unoptimized

FOCUS_WEIGHTS = read_weights(WEIGHTS_DIRECTORY / "focus.safetensors")


def encode_with_header(**header):
    return safetensors.numpy.save({"params/bias": np.zeros(1)}, {"jaxcam": json.dumps(header)})


def test_format1_weights_from_another_writer_load(tmp_path):
    """All-zero parameters give gains of 0.5, so the output is known in closed form."""
    shapes = {"kernel": (19, 8), "bias": (8,), "head_kernel": (2, 2), "head_bias": (2,)}
    header = {
        "format_version": 1,
        "system": "focus",
        "model": {"kind": "tracker", "units": 2, "window": 20},
    }
    arrays = {f"params/{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(
        arrays, tmp_path / "weights.safetensors", {"jaxcam": json.dumps(header)}
    )
    model = load(tmp_path)
    assert model.apply(model.params, np.float32([0, 4, 4])).tolist() == [0, 1, 2]


def test_saved_model_has_the_changed_params(tmp_path):
    model, path = load("focus"), tmp_path / "zero.safetensors"
    save_model(model.replace(params=jax.tree.map(lambda x: np.zeros(x.shape), model.params)), path)
    assert smooth_lens(np.float32([0, 4, 4]), weights=path).tolist() == [0, 1, 2]
    assert load(path).params["params"]["bias"].dtype == np.float32
    with pytest.raises(JaxcamError, match="exists"):
        save_model(model, path)
    save_model(model, path, force=True)
    assert path.read_bytes() == (WEIGHTS_DIRECTORY / "focus.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("bias", "message"), [(np.zeros(3), "the model needs"), (np.full(2, np.nan), "NaN")]
)
def test_invalid_params_are_not_saved_and_do_not_change_later_loads(tmp_path, bias, message):
    model = load("focus")
    model.params["params"]["head_bias"] = bias
    with pytest.raises(JaxcamError, match=message):
        save_model(model, tmp_path / "w.safetensors")
    assert not list(tmp_path.iterdir())
    jax.tree.map(np.testing.assert_array_equal, load("focus").params, FOCUS_WEIGHTS.variables)


def test_transposed_array_round_trips(tmp_path):
    matrix = np.arange(6.0).reshape(2, 3).T
    (tmp_path / "w").write_bytes(encode_weights(Weights("any", {}, {"params": {"w": matrix}})))
    np.testing.assert_array_equal(read_weights(tmp_path / "w").variables["params"]["w"], matrix)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x04N.", "not a whole safetensors"),
        (encode_weights(FOCUS_WEIGHTS)[:-9], "not a whole safetensors"),
        (safetensors.numpy.save({"w": np.zeros(1)}), "did not write"),
        (encode_with_header(format_version=99), "upgrade jaxcam"),
        (encode_with_header(format_version=1, system="os.path", model={}), "unknown system"),
        (encode_weights(FOCUS_WEIGHTS._replace(model={"units": 5})), "the model needs"),
    ],
    ids=range(6),
)
def test_invalid_weights_files_are_rejected(tmp_path, content, message):
    (tmp_path / "w.safetensors").write_bytes(content)
    with pytest.raises(JaxcamError, match=message):
        load(tmp_path / "w.safetensors")


@pytest.mark.parametrize("path", sorted(WEIGHTS_DIRECTORY.iterdir()), ids=lambda path: path.stem)
def test_shipped_weights_pass_variable_checks(tmp_path, path):
    (tmp_path / path.name).write_bytes(path.read_bytes())
    assert load(tmp_path / path.name).config == load(path.stem).config


def test_shipped_weights_total_under_12_mb():
    assert 0 < sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 12e6


def test_registering_existing_system_name_is_rejected():
    spec = get_system_spec("focus")
    with pytest.raises(JaxcamError, match="'focus' is already registered"):
        register_system(replace(spec, import_workloads=dict))
    assert get_system_spec("focus") is spec
