"""A user's module with a whole system, through every command."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from dataclasses import asdict
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam import JaxcamError, registry
from jaxcam.config import parse_config
from jaxcam.io.weights import Weights, encode_weights
from tests.commands import run_main

pytestmark = pytest.mark.unoptimized

MODULE_SOURCE = """
from collections.abc import Callable
from dataclasses import dataclass
import flax.linen as nn, numpy as np
import jaxcam

class Affine(nn.Module):
    use_bias: bool = False
    activation: Callable = lambda x: x

    @nn.compact
    def __call__(self, x):
        return self.activation(nn.Dense(1, self.use_bias)(x))

@dataclass(frozen=True)
class TaskConfig:
    offset: float = 0.0

class Regression(jaxcam.NetworkTask):
    def load_batch(self, example_indices, validation):
        return np.float32(np.sin(example_indices + 0.5 * validation))[:, None]

    def evaluate_batch(self, variables, batch, keys):
        errors = self.network.apply(variables, batch) - 2 * batch - self.config.offset
        return {"loss": errors**2}

    def compute_loss(self, variables, batch, keys):
        return jaxcam.LossOutput(self.evaluate_batch(variables, batch, keys)["loss"].mean(), {}, {})

SPEC = jaxcam.define_system(
    "affine", Affine, Regression, sample_inputs=[np.zeros((4, 1))], task_config=TaskConfig
)
"""
CONFIG_SOURCE = """
system = "user_module:SPEC"
steps = 100
batch = 8
optimizer.learning_rate = 0.2
model.use_bias = true
task.offset = 1
"""


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "user_module.py").write_text(MODULE_SOURCE)
    (directory / "config.toml").write_text(CONFIG_SOURCE)
    return directory


@pytest.fixture(autouse=True)
def isolate_imports(project_directory, monkeypatch):
    """Each test starts as a new process would: in the project, with nothing of it imported."""
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    registry._load_model_file.cache_clear()
    with chdir(project_directory), mock.patch.dict(registry._specs):
        yield
    sys.modules.pop("user_module", None)


@pytest.fixture
def workdir(project_directory):
    if not (project_directory / "run").exists():
        with mock.patch.dict(registry._specs):
            jaxcam.train_model("config.toml", "run")
        registry._load_model_file.cache_clear()
        del sys.modules["user_module"]
    return project_directory / "run"


def test_weights_load_only_after_the_user_names_the_system(workdir):
    with pytest.raises(JaxcamError, match="unknown system 'affine'; name its definition"):
        jaxcam.load(workdir)
    model = jaxcam.load(workdir, system="user_module:SPEC")
    assert model.config.use_bias
    np.testing.assert_allclose(model.apply(model.params, np.float32([[3]])), [[7]], atol=0.1)


def test_module_fields_round_trip_as_a_hashable_config():
    class Network(nn.Module):
        depth: int
        widths: Sequence[int] = (4, 8)
        activation: Callable | None = None

    config_type = jaxcam.define_interpolator("network", Network).import_model_config_type()
    with pytest.raises(JaxcamError, match=r"missing key model\.depth"):
        parse_config(config_type, {}, "model.")
    config = parse_config(config_type, {"depth": 2}, "model.")
    assert {config} == {parse_config(config_type, json.loads(json.dumps(asdict(config))))}


def test_module_that_a_weights_file_names_is_not_imported(tmp_path, project_directory):
    sys.path.append(str(project_directory))
    (tmp_path / "w").write_bytes(encode_weights(Weights("user_module:SPEC", {}, {})))
    with pytest.raises(JaxcamError, match="unknown system"):
        jaxcam.load(tmp_path / "w")
    assert "user_module" not in sys.modules


def test_eval_reproduces_the_validation_loss(workdir):
    result = run_main("eval", "validation", "config.toml", "--weights", workdir, "--json")
    last_row = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])
    assert json.loads(result.stdout)["loss"] == pytest.approx(last_row["validation/loss"], rel=1e-3)


def test_export_takes_a_reference(workdir, tmp_path):
    result = run_main("export", "user_module:SPEC", "--weights", workdir, "-o", tmp_path / "a.jax")
    assert "float32[n,1] -> float32[n,1]" in result.stdout
    exported = jax.export.deserialize(bytearray((tmp_path / "a.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(np.float32([[0], [1]])), [[1], [3]], atol=0.05)


@pytest.mark.slow
def test_profile_takes_weights_and_config(workdir):
    arguments = "--weights", workdir, "--system", "user_module:SPEC", "--config", "config.toml"
    result = run_main("profile", *arguments, "--seconds", "0")
    assert "affine_serving" in result.stdout
    assert "config_step" in result.stdout


def test_dictionary_config_fine_tunes_its_init(workdir, tmp_path):
    config = {"base": "config.toml", "init": workdir, "model": {"use_bias": False}}
    result = jaxcam.train_model(config, tmp_path, overrides=["task.offset=-1"])
    assert result.before["loss"] == pytest.approx(4, abs=0.1)
    assert result.load_model().params["params"]["Dense_0"]["bias"] == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("system=missing_module:SPEC", "No module named 'missing_module'"),
        ("system=user_module:SPECK", "user_module has no attribute SPECK"),
        ("system=user_module:Affine", "must be a SystemSpec"),
        ("system=user_module.py/x:SPEC", "expected a reference like"),
        ("model.activation=relu", "unknown key model.activation"),
        ("init=focus", "expected weights for affine, got weights for focus"),
    ],
)
def test_invalid_config_error_names_cause(tmp_path, override, message):
    with pytest.raises(JaxcamError, match=message):
        jaxcam.train_model("config.toml", tmp_path, overrides=[override])
