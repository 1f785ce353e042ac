import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcam.layers import apply_activation


@pytest.mark.parametrize(
    ("slope", "reference"), [(0.0, nn.relu), (0.1, lambda x: nn.leaky_relu(x, 0.1))]
)
def test_activation_and_its_derivative_match_flax(slope, reference):
    x, tangent = jnp.array([-2.0, -1e-6, 0.0, 1e-6, 3.0]), jnp.arange(1.0, 6.0)
    result = jax.jvp(lambda x: apply_activation(x, slope), [x], [tangent])
    np.testing.assert_allclose(result, jax.jvp(reference, [x], [tangent]), rtol=1e-6)
