"""The training loop in this process, on four CPU devices."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.traverse_util import flatten_dict
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxcam import JaxcamError, registry
from jaxcam.io.weights import read_weights
from jaxcam.training import devices, lease, loop
from jaxcam.training.batches import compute_batch_indices, load_batch
from jaxcam.training.config import OptimizerConfig, Phase
from jaxcam.training.loop import run_training
from jaxcam.training.step import build_step, init_train_state, init_variables
from jaxcam.training.task import LossOutput
from tests.training.toy import CONFIG, INPUTS, SPEC, SYSTEM, TRUE_KERNEL, ModelConfig

pytestmark = pytest.mark.unoptimized

# Written by jaxcam 0.1.0 with CONFIG. It has the checkpoint of step 4, and the metrics and
# weights of the complete run. Do not regenerate it: a format change requires a migration.
FORMAT1_WORKDIR = Path(__file__).with_name("format1_workdir")
LONG_CONFIG = replace(
    CONFIG,
    steps=120,
    log_every=20,
    evaluate_every=40,
    checkpoint_every=20,
    accumulate=1,
    optimizer=OptimizerConfig(0.05),
    trace_steps=(5, 6),
)


@pytest.fixture(scope="module", autouse=True)
def skip_lease_race_window():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(lease, "_RACE_WINDOW_S", 0)
        yield


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_exported_variables(workdir):
    return read_weights(workdir / "weights.safetensors").variables


def read_checkpoint_layout(directory):
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.metadata(directory / "default").item_metadata.tree
    return {path: (leaf.shape, leaf.dtype) for path, leaf in flatten_dict(tree).items()}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def result(workdir):
    """Trains in `workdir`."""
    return run_training(SYSTEM, LONG_CONFIG, workdir)


def test_training_converges_and_updates_batch_statistics(workdir, result):
    assert result.after["loss"] < 0.05 * (INPUTS @ TRUE_KERNEL).var()
    statistics = read_exported_variables(workdir)["batch_stats"]["norm"]
    np.testing.assert_allclose(statistics["mean"], INPUTS.mean(axis=0), atol=0.7)
    assert sorted(int(path.name) for path in (workdir / "checkpoints").iterdir()) == [80, 100, 120]


def test_phase_changes_loss_and_restarts_schedule(workdir, result):
    rows = read_metrics(workdir)
    assert [row["step"] for row in rows] == [20, 40, 60, 80, 100, 120]
    assert [row["adversarial"] > 0 for row in rows] == [False] * 3 + [True] * 3
    rates = [row["learning_rate"] for row in rows]
    assert rates[:3] == pytest.approx(rates[3:])
    assert rates[0] > rates[1] > rates[2]


def test_validation_counts_each_example_once(result):
    assert result.after["checksum"] == pytest.approx(INPUTS[:21, 0].sum())


def test_tensorboard_reads_scalars_images_and_trace(workdir, result):
    events = EventAccumulator(str(workdir / "tensorboard")).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("loss")]
    assert losses == [(row["step"], pytest.approx(row["loss"])) for row in read_metrics(workdir)]
    png = np.frombuffer(events.Images("red")[-1].encoded_image_string, np.uint8)
    assert cv2.imdecode(png, cv2.IMREAD_COLOR)[0, 0].tolist() == [0, 0, 255]
    assert list((workdir / "tensorboard/plugins/profile").rglob("*.xplane.pb"))


def test_weights_of_registered_system_load(workdir, result, monkeypatch):
    monkeypatch.setattr(registry, "_specs", dict(registry._specs))
    with pytest.raises(JaxcamError, match="unknown system 'toy'"):
        registry.load(workdir)
    registry.register_system(SPEC)
    model = registry.load(workdir)
    targets = INPUTS[:21] @ TRUE_KERNEL
    outputs, _ = jax.jit(model.apply, static_argnums=3)(model.params, INPUTS[:21], targets, False)
    assert np.square(outputs - targets).mean() == pytest.approx(result.after["loss"], rel=1e-3)


def test_checkpoint_layout_matches_format1(workdir, result):
    expected = read_checkpoint_layout(FORMAT1_WORKDIR / "checkpoints/4")
    assert read_checkpoint_layout(workdir / "checkpoints/120") == expected


def test_format1_workdir_resumes_with_same_metrics_and_weights(tmp_path):
    workdir = shutil.copytree(FORMAT1_WORKDIR, tmp_path / "run")
    (workdir / "weights.safetensors").unlink()
    run_training(SYSTEM, CONFIG, workdir)

    assert (workdir / "run.json").read_text() == (FORMAT1_WORKDIR / "run.json").read_text()
    for row, expected in zip(read_metrics(workdir), read_metrics(FORMAT1_WORKDIR), strict=True):
        # The timings show that only the steps after the checkpoint ran again.
        assert (row["examples_per_s"] == expected["examples_per_s"]) == (row["step"] <= 4)
        timings = {key: row[key] for key in ("examples_per_s", "input_wait_share")}
        assert row == pytest.approx(expected | timings, rel=1e-4)
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-4),
        read_exported_variables(workdir),
        read_exported_variables(FORMAT1_WORKDIR),
    )


def test_fine_tuning_without_improvement_exports_initial_weights(workdir, result, tmp_path):
    init = registry.Model("toy", ModelConfig(), None, read_exported_variables(workdir))
    config = replace(CONFIG, phases=(), optimizer=OptimizerConfig(learning_rate=50, final_share=1))
    tuned = run_training(SYSTEM, config, tmp_path, init=init)
    assert tuned.before == tuned.after == result.after
    assert tuned.best_step == 0
    assert read_metrics(tmp_path)[-1]["validation/loss"] > 10 * tuned.before["loss"]


def test_fine_tuning_resumes_after_model_config_gains_a_field(workdir, result, tmp_path):
    @dataclass(frozen=True)
    class ExtendedConfig(ModelConfig):
        depth: int = 1

    init = registry.Model("toy", ModelConfig(), None, read_exported_variables(workdir))
    config = replace(CONFIG, phases=(), steps=4)
    expected = run_training(SYSTEM, config, tmp_path, init=init)
    system = SYSTEM._replace(model_config_type=ExtendedConfig)
    assert run_training(system, config, tmp_path, init=init) == expected
    other = init.replace(params=jax.tree.map(np.negative, init.params))
    with pytest.raises(JaxcamError, match="init was"):
        run_training(system, config, tmp_path, init=other)


def test_zero_rate_scale_freezes_module(tmp_path):
    config = replace(CONFIG, phases=(Phase(0, {"rate_scales": {"generator": 0}}),))
    run_training(SYSTEM, config, tmp_path)
    before = init_variables(SYSTEM.build_task(config, {}), config)["params"]
    after = read_exported_variables(tmp_path)["params"]
    change = jax.tree.map(lambda a, b: np.abs(a - b).max(), before, after)
    assert change["generator"]["kernel"] < 1e-6 < change["norm"]["scale"]


def test_unknown_rate_scale_in_late_phase_is_rejected_before_training(tmp_path):
    config = replace(CONFIG, phases=(Phase(0.9, {"rate_scales": {"critik": 2}}),))
    with pytest.raises(JaxcamError, match="critik; did you mean critic"):
        run_training(SYSTEM, config, tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


class RegressionTask:
    def load_batch(self, example_indices, validation):
        return INPUTS[example_indices]

    def compute_loss(self, variables, batch, keys):
        residuals = batch @ variables["params"]["w"] - batch @ TRUE_KERNEL
        return LossOutput((residuals**2).mean(), {}, {})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_step_matches_adamw_and_donates_state(accumulate):
    optimizer = OptimizerConfig(0.1, warmup_share=0, weight_decay=0.1, clip_norm=9.0)
    config = replace(
        CONFIG, steps=3, phases=(), accumulate=accumulate, optimizer=optimizer, average=0.1
    )
    task, params = RegressionTask(), {"w": np.ones((4, 1), np.float32)}
    train_step = build_step(task, config, config.build_stages()[0])
    state = devices.replicate_tree(init_train_state({"params": params}))
    adamw = optax.adamw(optax.cosine_decay_schedule(0.1, 3), weight_decay=0.1)
    reference = optax.chain(optax.clip_by_global_norm(9.0), adamw)
    reference_state, average = reference.init(params), params["w"]

    @jax.jit
    def apply_reference_step(params, reference_state, batch):
        gradient = jax.grad(lambda p: task.compute_loss({"params": p}, batch, None).loss)(params)
        updates, reference_state = reference.update(gradient, reference_state, params)
        return optax.apply_updates(params, updates), reference_state

    for offset in (0, 16, 32):
        donated_state = state
        batch = load_batch(task, compute_batch_indices(config), offset, validation=False)
        state, _ = train_step(donated_state, batch)
        assert donated_state.variables["params"]["w"].is_deleted()
        inputs = INPUTS[offset : offset + 16]
        params, reference_state = apply_reference_step(params, reference_state, inputs)
        average = 0.1 * average + 0.9 * params["w"]
    state = devices.fetch_replica(state)
    np.testing.assert_allclose(state.variables["params"]["w"], params["w"], rtol=1e-5)
    np.testing.assert_allclose(state.averaged_params["w"], average, rtol=1e-5)


class ArraySpy:
    """Wraps a device array, and reports every access that could wait for its value."""

    def __init__(self, array, on_access):
        self.array, self._on_access = array, on_access

    def __getattr__(self, name):
        self._on_access()
        return getattr(self.array, name)

    def __bool__(self):
        self._on_access()
        return bool(self.array)


def test_step_results_are_not_accessed_between_logged_steps(tmp_path, monkeypatch):
    """JAX's transfer guard cannot check this: on a CPU, reading an array is not a transfer."""
    intervals = dict.fromkeys(("log_every", "evaluate_every", "checkpoint_every"), 99)
    config = replace(CONFIG, phases=(), **intervals)
    step_count, accessed_at = 0, set()

    def wrap_array(array):
        return ArraySpy(array, lambda: accessed_at.add(step_count))

    def build_spied_step(*arguments):
        train_step = build_step(*arguments)

        def run_step(state, batch):
            nonlocal step_count
            step_count += 1
            results = train_step(jax.tree.map(lambda x: getattr(x, "array", x), state), batch)
            return results if step_count == config.steps else jax.tree.map(wrap_array, results)

        return run_step

    monkeypatch.setattr(loop, "build_step", build_spied_step)
    run_training(SYSTEM, config, tmp_path)
    assert accessed_at == {config.steps}


def test_non_finite_loss_stops_run_and_keeps_last_checkpoint(tmp_path):
    with pytest.raises(JaxcamError, match="non-finite at step 7; the checkpoint of step 4 is kept"):
        run_training(SYSTEM, replace(CONFIG, task={"nan_example_index": 6 * 16 + 3}), tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]
    assert not (tmp_path / "weights.safetensors").exists()
    assert np.isfinite(run_training(SYSTEM, CONFIG, tmp_path).after["loss"])


def test_steps_reduced_to_checkpoint_exports_weights_of_that_step(tmp_path):
    config = replace(CONFIG, evaluate_every=99, task={"nan_example_index": 99})
    with pytest.raises(JaxcamError, match="non-finite"):
        run_training(SYSTEM, config, tmp_path)
    assert run_training(SYSTEM, replace(CONFIG, steps=4), tmp_path).best_step == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": {"width": 9}}, "model.width was 8 and is now 9"),
        ({"seed": 5}, "seed was 0 and is now 5"),
        ({"steps": 50}, "is at step 120"),
        ({"batch": 18}, "multiple of 8"),
        ({"phases": (Phase(0.9, {}, {"adversarail": 1}),)}, "did you mean task.adversarial"),
    ],
)
def test_incompatible_config_is_rejected_without_changing_workdir(
    workdir, result, overrides, message
):
    def read_files():
        return {path: path.read_bytes() for path in workdir.iterdir() if path.is_file()}

    expected = read_files()
    with pytest.raises(JaxcamError, match=message):
        run_training(SYSTEM, replace(CONFIG, **{"steps": 120} | overrides), workdir)
    assert read_files() == expected


def test_weights_without_run_record_are_not_overwritten(tmp_path):
    (tmp_path / "weights.safetensors").write_text("unrelated")
    with pytest.raises(JaxcamError, match=r"no run\.json"):
        run_training(SYSTEM, CONFIG, tmp_path)


@pytest.mark.parametrize("corruption", ["array", "metadata"])
def test_corrupt_checkpoint_falls_back_to_previous(workdir, result, tmp_path, caplog, corruption):
    copy = shutil.copytree(workdir, tmp_path / "run")
    directory = copy / "checkpoints/120/default"
    if corruption == "array":
        # Rewritten through Orbax, so that only the checksum can reveal the change.
        with ocp.StandardCheckpointer() as checkpointer:
            tree = checkpointer.restore(directory)
            tree["best"]["loss"] = np.nextafter(tree["best"]["loss"], 0)
            checkpointer.save(directory, tree, force=True)
    else:
        (directory / "_METADATA").write_text("{")
    (copy / "weights.safetensors").unlink()
    run_training(SYSTEM, LONG_CONFIG, copy)
    [warning] = [record for record in caplog.records if "cannot read" in record.message]
    assert warning.message.endswith("falling back to step 100")
    assert ("checksum" in warning.message) == (corruption == "array")
    expected = read_exported_variables(workdir)
    jax.tree.map(np.testing.assert_array_equal, read_exported_variables(copy), expected)
