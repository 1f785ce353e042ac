import re

import jax
import pytest

from jaxcam import JaxcamError
from jaxcam.registry import WEIGHTS_DIRECTORY, get_system_spec, load
from jaxcam.training.config import list_recipes, read_config
from jaxcam.training.profiling import build_step_workload

pytestmark = pytest.mark.unoptimized


def import_system(config):
    return get_system_spec(config.system).import_training_system()


def build_task(config):
    return import_system(config).build_task(config, config.task)


def test_overrides_and_base_merge_by_key(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_bytes(b'\xef\xbb\xbfbase = "focus_blstm20_ma"\r\n[model]\r\nunits = 8\r\n')
    config = read_config(
        path, ["steps=1e5", "model.kind=ulstm", "trace_steps=[3, 4]", "remat=true"]
    )
    assert config.model == {"kind": "ulstm", "window": 20, "units": 8}
    assert (config.steps, config.trace_steps, config.remat) == (100_000, (3, 4), True)
    assert isinstance(config.steps, int)


def test_base_cycle_is_rejected(tmp_path):
    (tmp_path / "a.toml").write_text('base = "a.toml"')
    with pytest.raises(JaxcamError, match="exceeds 8 levels; check for a cycle"):
        read_config(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("step=5", "did you mean steps"),
        ("optimizer.learning_rte=1", "did you mean optimizer.learning_rate"),
        ("model.unit=3", "did you mean model.units"),
        ("phases=[{strat=0.5}]", "did you mean phases[0].start"),
        ("task.controllers=['scam']", "did you mean scan"),
        ("steps=2.5", "steps = 2.5; expected `int`"),
        ("steps=true", "steps = True; expected `int`"),
        ("batch=0", "batch = 0; expected `int` >= 1"),
        ("phases=[{start=2}]", "phases[0].start = 2; expected `float` <= 1"),
        ("trace_steps=[1, 'x']", "trace_steps = [1, 'x']; expected `int`"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate = nan; expected"),
        ("optimizer.learning_rate=inf", "optimizer.learning_rate = inf; expected a finite"),
        ("optimizer.rate_scales.head=nan", "optimizer.rate_scales.head = nan; expected a finite"),
        ("dtype=bfloat", "did you mean bfloat16"),
        ("optimizer=3", "optimizer = 3; expected `table`"),
        ("steps", "KEY=VALUE"),
        ("system=fokus", "did you mean focus"),
    ],
)
def test_invalid_override_error_names_cause(override, message):
    with pytest.raises(JaxcamError, match=re.escape(message)):
        build_task(read_config("focus", [override]))


def test_invalid_integer_literal_error_lists_choices():
    with pytest.raises(JaxcamError, match=r"model\.taps = 2; expected one of 1, 3"):
        build_task(read_config("interpolation", ["model.taps=2"]))


@pytest.mark.parametrize("name", [path.stem for path in WEIGHTS_DIRECTORY.glob("*.safetensors")])
def test_shipped_model_matches_its_recipe(name):
    config = read_config(name)
    assert import_system(config).parse_model_config(config) == load(name).config


@pytest.mark.parametrize("name", list_recipes())
def test_recipe_builds_task(name):
    assert build_task(read_config(name)).validation_size


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("focus", []),
        ("focus_blstm20_sg", []),
        pytest.param(
            "stabilization", ["task.scenes=1", "model.channels=2"], marks=pytest.mark.slow
        ),
        pytest.param(
            "interpolation",
            ["batch=8", "task.crop=16", "model.depths=[1,1,1,1]"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "homography_unlabelled",
            ["batch=8", "model.width=32", "model.depths=[[1],[0,0],[0,0,0]]"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_train_step_lowers_for_accelerators(name, overrides):
    config = read_config(name, ["dtype=bfloat16", "remat=true", "accumulate=2", *overrides])
    step, arguments, *_ = build_step_workload(import_system(config), config)
    module = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "all_reduce" in module
    assert "bf16" in module
    assert "callback" not in module


def test_oversized_config_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "large.toml").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(JaxcamError, match="over the limit of 16 MB"):
        read_config(tmp_path / "large.toml", [])
