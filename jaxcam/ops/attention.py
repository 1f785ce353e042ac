"""Self-attention within small windows, with a backward pass that saves a GPU memory traffic.

With head sizes of 4 to 32, the logits are several times larger than everything else in a block.
cuDNN's fused attention needs head sizes that are multiples of 8, and a GPU to compile.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcam.ops.platforms import dispatch_by_platform

Heads = Float[Array, "n windows cells heads size"]
Bias = Float[Array, "heads cells cells"]
Regions = Int[Array | np.ndarray, "windows cells"]

_REGION_PENALTY = 100


def attend_in_windows(
    query: Heads, key: Heads, value: Heads, bias: Bias, regions: Regions | None
) -> Heads:
    """Returns `softmax(query @ key.T + bias) @ value`. The caller scales `query`.

    `bias` is float32, with queries on its rows. Cells of different `regions` do not attend to each
    other. On a GPU, only reverse-mode differentiation is supported.
    """
    return dispatch_by_platform(
        *(query, key, value, bias, regions),
        cuda=_compute_attention_with_custom_vjp,
        default=_compute_attention,
    )


def _compute_attention(
    query: Heads, key: Heads, value: Heads, bias: Bias, regions: Regions | None
) -> Heads:
    return _run_forward(query, key, value, bias, regions)[0]


def _run_forward(
    query: Heads, key: Heads, value: Heads, bias: Bias, regions: Regions | None
) -> tuple[Heads, tuple]:
    logits = jnp.einsum("nwqhc,nwkhc->nwhqk", query, key).astype(jnp.float32)
    logits += bias[None, None]
    if regions is not None:
        labels = jnp.asarray(regions)[None, :, None]
        logits -= _REGION_PENALTY * (labels[..., None] != labels[..., None, :])
    weights = jax.nn.softmax(logits).astype(value.dtype)
    output = jnp.einsum("nwhqk,nwkhc->nwqhc", weights, value)
    return output, (query, key, value, weights, output)


def _run_backward(residuals: tuple, cotangent: Heads) -> tuple:
    """Takes the softmax's row sums from the output, so no float32 array has the logits' size."""
    query, key, value, weights, output = residuals
    row_sums = (cotangent.astype(jnp.float32) * output).sum(-1).mT[..., None]
    weight_gradient = jnp.einsum("nwqhc,nwkhc->nwhqk", cotangent, value)
    logit_gradient = weights * (weight_gradient - row_sums.astype(weights.dtype))
    return (
        jnp.einsum("nwhqk,nwkhc->nwqhc", logit_gradient, key),
        jnp.einsum("nwhqk,nwqhc->nwkhc", logit_gradient, query),
        jnp.einsum("nwhqk,nwqhc->nwkhc", weights, cotangent),
        logit_gradient.sum(axis=(0, 1), dtype=jnp.float32),
        None,
    )


_compute_attention_with_custom_vjp = jax.custom_vjp(_compute_attention)
_compute_attention_with_custom_vjp.defvjp(_run_forward, _run_backward)
