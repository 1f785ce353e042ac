"""Users' networks and losses in the interpolation system, and the SepConv example."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcam
from jaxcam import JaxcamError, registry
from jaxcam.synthetic.textures import generate_dead_leaves
from jaxcam.training.runs import resolve_run
from tests.commands import run_main
from tests.media import make_video, probe_media

pytestmark = pytest.mark.unoptimized

EXAMPLE = Path(__file__).parents[2] / "examples/sepconv.py"
TEXTURE = generate_dead_leaves(np.random.default_rng(0), 32, 128)[..., :3]
FRAMES = np.stack([TEXTURE[:, shift : shift + 32] for shift in range(0, 80, 2)])


class CrossFade(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, a, b, train):
        assert a.shape[1] % 8 == a.shape[2] % 8 == 0
        residual = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(a))
        return self.gain * (a + b) / 2 + self.param("scale", nn.initializers.zeros, ()) * residual


def compute_brightness(prediction, target, inputs):
    return prediction.mean(axis=(1, 2, 3)) + 0 * (target + inputs[1]).sum()


@pytest.fixture(autouse=True)
def restore_registry():
    with mock.patch.dict(registry._specs):
        yield


@pytest.fixture
def video(tmp_path):
    make_video(tmp_path / "pan.mp4", FRAMES, options={"crf": "0"})
    return tmp_path / "pan.mp4"


def create_model(network_type):
    spec = jaxcam.define_interpolator("cross_fade", network_type, size_multiple=8)
    config = spec.import_model_config_type()()
    network = spec.import_model_builder()(config)
    return registry.Model(
        spec.name, config, network.apply, network.init_variables(jax.random.key(0))
    )


def test_array_function_and_export_bisect_to_each_time():
    model, t = create_model(CrossFade), np.float32([0, 0.25, 0.5, 0.7, 1])
    a, b = (np.full((5, 5, 6, 3), value, np.uint8) for value in (0, 160))
    assert (jaxcam.interpolate(a, b, 0.25, weights=model) == 40).all()
    frames = jaxcam.export_model(model, (6, 5)).call(a, b, t)
    assert frames[:, 0, 0, 0].tolist() == [0, 40, 80, 110, 160]


def test_edited_network_is_traced_again():
    def define_network(value):
        class Constant(nn.Module):
            def __call__(self, a, b):
                return jnp.full_like(a, value)

        return Constant

    a, b = (np.full((8, 8, 3), value, np.uint8) for value in (0, 160))
    for value in (0.2, 0.4):
        frame = jaxcam.interpolate(a, b, weights=create_model(define_network(value)))
        assert (frame == round(255 * value)).all()


def test_wrong_output_shape_is_rejected():
    class Grey(nn.Module):
        def __call__(self, a, b):
            return a[..., :1]

    with pytest.raises(JaxcamError, match=r"Grey must return an array of shape \(1, 32, 32, 3\)"):
        jaxcam.interpolate(*FRAMES[:2], weights=create_model(Grey))


def test_loss_has_the_extra_term_and_updates_batch_statistics(video, monkeypatch):
    monkeypatch.setitem(sys.modules, "user_losses", mock.Mock(brightness=compute_brightness))
    variables = create_model(CrossFade).params
    table = {
        "data": video,
        "crop": 16,
        "synthetic_share": 0,
        "extra_loss": "user_losses:brightness",
    }
    system, config, _ = resolve_run({"system": "cross_fade", "task": table})

    def compute_loss(extra_cost):
        task = system.build_task(config, config.task | {"extra_cost": extra_cost})
        keys = jax.random.split(jax.random.key(0), 2)
        return jax.jit(task.compute_loss)(variables, task.load_batch(np.arange(2), False), keys)

    plain, weighted = compute_loss(0), compute_loss(3)
    assert 0.1 < weighted.metrics["extra"] < 0.9
    assert weighted.loss == pytest.approx(plain.loss + 3 * weighted.metrics["extra"])
    assert (weighted.updated_collections["batch_stats"]["BatchNorm_0"]["mean"] > 0).all()


@pytest.mark.slow
def test_sepconv_example_trains_and_its_weights_run_in_commands(tmp_path, video, monkeypatch):
    overrides = [
        "steps=60",
        "batch=4",
        "model.taps=5",
        "model.channels=8",
        "task.crop=16",
        "log_every=10",
    ]
    overrides += [f"task.data={video}", "task.validation_examples=8"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path), *overrides])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    for name in ("l1", "l1_tcl"):
        first_row = (tmp_path / name / "metrics.jsonl").read_text().splitlines()[0]
        assert ("tcl" in json.loads(first_row)) == (name == "l1_tcl")
    del registry._specs["sepconv"]

    weights = "--weights", tmp_path / "l1_tcl", "--system", "examples.sepconv:SPEC"
    result = run_main("eval", "interpolation", video, *weights, "--json", "--frames", "4")
    scores = json.loads(result.stdout)["scores"]
    assert scores["model"]["psnr"] > scores["mean of both"]["psnr"] + 0.3
    assert run_main("interpolate", video, "-o", tmp_path / "out.mp4", *weights).returncode == 0
    assert len(probe_media(tmp_path / "out.mp4").rgb) == 2 * len(FRAMES)
