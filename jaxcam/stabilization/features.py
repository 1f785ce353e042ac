"""The network's input: the flow that the frames would have after the planned warp.

The measured flow is transformed by that warp, so no frame is warped and analyzed a second time.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcam.geometry import fields
from jaxcam.ops.sampling import sample_frames
from jaxcam.stabilization.config import CELL_SIZE

FlowFeatures = Float[Array, "*frames rows columns 6"]
"""For each output cell, in x and y and in thumbnail pixels: the displacement to the next frame, the
acceleration that remains after the smooth correction, and that acceleration's weight in [0, 1]."""


def interpolate_cells(
    cells: Float[Array, "frames rows columns c"],
    frame_indices: Int[np.ndarray, "*#points"],
    uv: Float[Array | np.ndarray, "*points 2"],
) -> Float[Array, "*points c"]:
    """Interpolates bilinearly between the centres of `cells`, each point in its own frame."""
    _, rows, columns, _ = cells.shape
    u, v = jnp.unstack(uv, axis=-1)
    return sample_frames(
        cells, frame_indices, (u + 1) * columns / 2 - 0.5, (v + 1) * rows / 2 - 0.5
    )


def get_pixels_per_uv(rows: int, columns: int) -> Float[np.ndarray, "1 1 1 2"]:
    return np.array([[[[columns, rows]]]], np.float32) * CELL_SIZE / 2


def compute_flow_features(
    cells: Float[Array, "frames rows columns 6"],
    crops: Float[Array | np.ndarray, "frames+1"],
    field_uv: Float[Array | np.ndarray, "frames+1 terms 2"],
) -> FlowFeatures:
    """Transforms each pair's `motion.Cells` by the warps (`crops`, `field_uv`) of its frames."""
    uv = fields.compute_cell_centres(*cells.shape[1:3]).astype(np.float32)
    crops = crops[:, None, None, None]
    source_uv = crops * uv[None] + jnp.einsum(
        "rct,fta->frca", fields.evaluate_basis(uv).astype(np.float32), field_uv, precision="highest"
    )
    flow, residual, weight = jnp.split(cells, 3, axis=-1)
    weighted = jnp.concatenate([flow, weight * residual, weight], axis=-1)
    sampled = interpolate_cells(weighted, np.arange(len(cells))[:, None, None], source_uv[:-1])
    flow, residual, weight = jnp.split(sampled, 3, axis=-1)
    velocity = flow - jnp.diff(source_uv, axis=0) * get_pixels_per_uv(*cells.shape[1:3])
    acceleration = residual / (weight + 1e-6)
    return jnp.concatenate([velocity / crops[1:], acceleration / crops[1:], weight], axis=-1)
