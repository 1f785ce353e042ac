"""`remat=true` changes the gradient program of every network, and none of its variables."""

import jax
import pytest
from jax.extend.core import jaxprs_in_params

from jaxcam.registry import get_system_spec
from jaxcam.training.config import read_config
from jaxcam.training.devices import AXIS_NAME


def count_matmuls(jaxpr):
    """Counts matrix products and convolutions, including those of nested programs."""
    return sum(
        (equation.primitive.name in ("dot_general", "conv_general_dilated"))
        + sum(map(count_matmuls, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def trace_gradient(recipe, overrides):
    """Returns the shapes of the variables, and the jaxpr of the loss's gradient."""
    config = read_config(recipe, overrides)
    task = get_system_spec(config.system).import_training_system().build_task(config, config.task)
    batch = task.create_sample_batch(1)
    variables = jax.eval_shape(lambda: task.init_variables(jax.random.key(0)))

    def compute_loss(params, variables):
        keys = jax.random.split(jax.random.key(0), 1)
        return task.compute_loss(variables | {"params": params}, batch, keys).loss

    trace = jax.make_jaxpr(jax.grad(compute_loss), axis_env=[(AXIS_NAME, 1)])
    return variables, trace(variables["params"], variables).jaxpr


SLOW_CASES = {
    "stabilization": ["task.scenes=1", "model.channels=2"],
    "interpolation": ["task.crop=16", "task.synthetic_share=0", "model.depths=[1,1,1,1]"],
    "interpolation_paper": ["task.crop=16", "model.channels=8", "model.blocks=1"],
    "homography": ["model.width=32", "model.depths=[[1],[0,0],[0,0,0]]"],
}


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("focus", ["task.controllers=['scan']", "task.refocuses=0"]),
        ("focus_blstm10_ma", ["task.controllers=['scan']"]),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES.items()),
    ],
)
def test_remat_recomputes_matmuls_and_keeps_variable_paths(recipe, overrides):
    variables, jaxpr = trace_gradient(recipe, overrides)
    remat_variables, remat_jaxpr = trace_gradient(recipe, [*overrides, "remat=true"])
    assert count_matmuls(remat_jaxpr) > count_matmuls(jaxpr)
    assert remat_variables == variables
