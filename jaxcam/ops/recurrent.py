"""An LSTM layer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops.taps import sum_terms

# Up to this many input features, products that fuse into the gates are faster than a matmul.
_MAX_FUSED_FEATURES = 4


@partial(jax.jit, static_argnames="final_only")
def lstm(
    x: Float[Array, "*batch steps features"],
    input_kernel: Float[Array, "directions features 4*units"],
    hidden_kernel: Float[Array, "directions units 4*units"],
    bias: Float[Array, "directions 4*units"],
    *,
    final_only: bool = False,
) -> Float[Array, "... directions*units"]:
    """Applies an LSTM from a zero state, in one direction or in both within one loop.

    Gates are in PyTorch's order: input, forget, cell, output. The cell state is float32.

    Args:
        x: The input sequences. Their dtype is that of the matmuls and of the result.
        input_kernel: Weights from the features to the gates. A second direction runs backwards.
        hidden_kernel: Weights from the hidden state to the gates.
        bias: The gates' biases.
        final_only: Whether to return only each direction's last output, without a steps axis.
    """
    _check_lstm_arguments(x, input_kernel, hidden_kernel, bias)
    *batch, steps, features = x.shape
    directions, units, _ = hidden_kernel.shape
    # sigmoid(z) = (1 + tanh(z / 2)) / 2, so that one tanh serves all four gates.
    gate_scales = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), units)[None, None]
    input_kernel, hidden_kernel = (
        (kernel * gate_scales).astype(x.dtype) for kernel in (input_kernel, hidden_kernel)
    )
    bias = (bias[:, None] * gate_scales).astype(jnp.float32)
    matmul = partial(jnp.matmul, preferred_element_type=jnp.float32)

    def project_inputs(inputs: Array) -> Array:
        if features > _MAX_FUSED_FEATURES:
            return matmul(inputs, input_kernel)
        inputs = inputs.astype(jnp.float32)
        return sum_terms([inputs[..., i, None] * input_kernel[:, i, None] for i in range(features)])

    def run_step(state: tuple, step: tuple[Array, Array]) -> tuple[tuple, None]:
        (hidden, cell, outputs), (inputs, index) = state, step
        gates = jnp.tanh(matmul(hidden, hidden_kernel) + bias + project_inputs(inputs))
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
        cell = (0.5 * forget_gate + 0.5) * cell + (0.5 * input_gate + 0.5) * candidate
        hidden = ((0.5 * output_gate + 0.5) * jnp.tanh(cell)).astype(x.dtype)
        # Writing in the output layout avoids a transpose after the loop.
        for direction, time in enumerate((index, steps - 1 - index)[:directions]):
            start_indices = 0, time, direction * units
            outputs = lax.dynamic_update_slice(
                outputs, hidden[direction, :, None], start_indices, allow_negative_indices=False
            )
        return (hidden, cell, outputs), None

    sequences = x.reshape(-1, steps, features)
    time_major = jnp.stack([sequences, sequences[:, ::-1]][:directions]).transpose(2, 0, 1, 3)
    zeros = jnp.zeros((directions, sequences.shape[0], units), jnp.float32)
    initial_state = (
        zeros.astype(x.dtype),
        zeros,
        jnp.zeros((sequences.shape[0], steps, directions * units), x.dtype),
    )
    (hidden, _, outputs), _ = lax.scan(run_step, initial_state, (time_major, jnp.arange(steps)))
    if final_only:
        return hidden.swapaxes(0, 1).reshape(*batch, directions * units)
    return outputs.reshape(*batch, steps, directions * units)


def _check_lstm_arguments(x: Array, input_kernel: Array, hidden_kernel: Array, bias: Array) -> None:
    is_valid = (
        x.ndim >= 2
        and min(x.shape[-2:]) > 0
        and hidden_kernel.ndim == 3
        and len(hidden_kernel) in (1, 2)
        and hidden_kernel.shape[2] == 4 * hidden_kernel.shape[1]
        and bias.shape == hidden_kernel.shape[::2]
        and input_kernel.shape == (len(bias), x.shape[-1], bias.shape[1])
    )
    if not is_valid:
        raise ValueError(
            "expected [..., T, F], [D, F, 4U], [D, U, 4U] and [D, 4U] for 1 or 2 directions D, "
            f"got {x.shape}, {input_kernel.shape}, {hidden_kernel.shape} and {bias.shape}"
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"expected floating-point inputs, got {x.dtype}")
