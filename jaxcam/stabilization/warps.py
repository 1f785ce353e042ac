"""A clip's backward maps and camera path: saving them, and applying them to other frames."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcam.errors import JaxcamError
from jaxcam.geometry.fields import compute_cell_centres
from jaxcam.io.outputs import wrap_write_errors, write_atomically
from jaxcam.ops.sampling import remap
from jaxcam.stabilization.letterbox import ActiveArea
from jaxcam.stabilization.mesh_rendering import (
    convert_to_pixels,
    convert_to_uv,
    select_supersampling,
)

Size = tuple[int, int]

FORMAT_VERSION = 1
_MAX_ASPECT_ERROR = 0.02
_NEWTON_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class Warps:
    """The geometry of a stabilized clip, in pixels of the stored frames. Sizes are (width, height).

    Attributes:
        source_xy: Node (i, j) of a frame is the source position that the output shows at
            x = j * `step`, y = i * `step`. The map is bilinear between nodes.
        step: The spacing of the nodes.
        source_size: The size of the source.
        output_size: The size of the output.
        active_area: The (top, left, height, width) in the output that is warped. Outside it are
            letterbox bars, which are copied.
        times_s: Each frame's time from the source's first frame.
        shots: Each frame's shot, counted from 0.
        crops: The fraction of the view that each frame keeps.
        camera_path: The camera's measured position since the start of the shot: x and y in source
            pixels, and roll in radians from x towards y.
        stabilized_path: The same for the output's virtual camera.
    """

    source_xy: Float[np.ndarray, "frames rows columns 2"]
    step: int
    source_size: Size
    output_size: Size
    active_area: tuple[int, int, int, int]
    times_s: Float[np.ndarray, "frames"]
    shots: Int[np.ndarray, "frames"]
    crops: Float[np.ndarray, "frames"]
    camera_path: Float[np.ndarray, "frames 3"]
    stabilized_path: Float[np.ndarray, "frames 3"]

    def __len__(self) -> int:
        return len(self.source_xy)

    def compute_map(
        self, index: int, source_size: Size | None = None
    ) -> Float[np.ndarray, "h w 2"]:
        """Returns the source position of every output pixel, for `cv2.remap` or `ops.remap`.

        Args:
            index: The frame's index.
            source_size: The size of another copy of the source. The output is scaled with it.
        """
        return self._compute_dense_map(index, source_size or self.source_size, 1)

    def warp_frames(
        self,
        frames: Sequence[np.ndarray] | np.ndarray | jax.Array,
        method: Literal["nearest", "bilinear", "cubic", "lanczos"] = "cubic",
    ) -> Shaped[np.ndarray, "t h w *c"]:
        """Returns `frames` warped as the source was, in their own dtype.

        Args:
            frames: `[T, H, W]` or `[T, H, W, C]`, at any resolution with the source's aspect ratio.
            method: The interpolation. "nearest" suits masks and labels, and takes any dtype.
        """
        array = np.asarray(frames)
        if array.ndim not in (3, 4) or len(array) != len(self):
            raise JaxcamError(
                f"expected frames [{len(self)}, H, W] or [{len(self)}, H, W, C], got {array.shape}"
            )
        if (
            method != "nearest"
            and array.dtype.kind != "f"
            and array.dtype not in (np.uint8, np.uint16)
        ):
            raise JaxcamError(
                f'frames of dtype {array.dtype} need method="nearest", got {method!r}'
            )
        size = array.shape[2], array.shape[1]
        width, height = self.scale_output_size(size)
        result = np.empty((len(array), height, width, *array.shape[3:]), array.dtype)
        factor = self.select_supersampling()
        for index, frame in enumerate(array):
            if method == "nearest":
                x, y = np.rint(self.compute_map(index, size)).astype(int).transpose(2, 0, 1)
                result[index] = frame[y.clip(0, size[1] - 1), x.clip(0, size[0] - 1)]
                continue
            xy = self._compute_dense_map(index, size, factor)
            samples = jax.device_get(remap(np.atleast_3d(frame), xy, method=method))
            means = samples.reshape(height, factor, width, factor, -1).mean(axis=(1, 3))
            result[index] = (means if array.dtype.kind == "f" else means.round()).reshape(
                result.shape[1:]
            )
        return result

    def warp_points(
        self, index: int, xy: Float[np.ndarray, "*points 2"] | Sequence
    ) -> Float[np.ndarray, "*points 2"]:
        """Returns the output's pixels that show the source's points `xy` in frame `index`.

        A point that the output does not show gives NaN.
        """
        target_xy = np.asarray(xy, float)
        if target_xy.shape[-1:] != (2,):
            raise JaxcamError(f"expected points [..., 2], got {target_xy.shape}")
        is_finite = np.isfinite(target_xy).all(axis=-1, keepdims=True)
        goal_xy, top, left, height, width = np.where(is_finite, target_xy, 0), *self.active_area
        low_xy, high_xy = np.array([left, top]) - 0.5, np.array([left + width, top + height]) - 0.5
        output_xy = np.broadcast_to((low_xy + high_xy) / 2, goal_xy.shape)
        for _ in range(_NEWTON_ITERATIONS):
            source_xy = self.interpolate_mesh(index, output_xy)
            columns = [self.interpolate_mesh(index, output_xy + d) - source_xy for d in np.eye(2)]
            change = np.linalg.pinv(np.stack(columns, axis=-1)) @ (goal_xy - source_xy)[..., None]
            output_xy = np.clip(output_xy + change[..., 0], low_xy, high_xy)
        errors = np.abs(self.interpolate_mesh(index, output_xy) - goal_xy)
        result = np.where(is_finite & (errors < 1e-2).all(-1, keepdims=True), output_xy, np.nan)
        is_in_bars = self._is_in_bars(target_xy) & (
            np.abs(convert_to_uv(target_xy, self.output_size)) <= 1
        ).all(axis=-1)
        return np.where(is_in_bars[..., None], target_xy, result)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes a .npz file with an array for each attribute. `force` replaces an existing one."""
        with (
            write_atomically(Path(path), force=force) as temporary_path,
            wrap_write_errors(Path(path)),
            temporary_path.open("wb") as file,
        ):
            arrays = {field.name: getattr(self, field.name) for field in fields(self)}
            np.savez(file, version=FORMAT_VERSION, **arrays)

    def scale_output_size(self, source_size: Size) -> Size:
        """Returns the output's size for a copy of the source that has `source_size`."""
        scale_x, scale_y = np.divide(source_size, self.source_size).tolist()
        if abs(scale_x / scale_y - 1) > _MAX_ASPECT_ERROR:
            sizes = ("x".join(map(str, size)) for size in (self.source_size, source_size))
            raise JaxcamError(
                "the warps are for the aspect ratio of {}, but the frames are {}".format(*sizes)
            )
        if self.output_size == self.source_size:
            return source_size
        if source_size == self.source_size:
            return self.output_size
        # Even sides suit 4:2:0 video.
        width, height = np.multiply(self.output_size, (scale_x / 2, scale_y / 2)).round().clip(1)
        return 2 * int(width), 2 * int(height)

    def scale_active_area(self, output_size: Size) -> ActiveArea | None:
        """Returns `active_area` in an output of `output_size`, or None if there are no bars."""
        top, left, height, width = self.active_area
        if (width, height) == self.output_size:
            return None
        edges = np.array([[left, top], [left + width, top + height]])
        scaled = 2 * np.rint(edges * np.divide(output_size, self.output_size) / 2).astype(int)
        (left, top), (right, bottom) = np.where(
            edges == self.output_size, output_size, scaled
        ).tolist()
        return ActiveArea(top, left, bottom - top, right - left)

    def select_supersampling(self) -> int:
        """Returns the number of samples along each side of an output pixel that avoids aliasing."""
        row, column = (count // 2 - 1 for count in self.source_xy.shape[1:3])
        cell = self.source_xy[:, row : row + 2, column : column + 2]
        sides = np.linalg.norm(
            [cell[:, 1, 0] - cell[:, 0, 0], cell[:, 0, 1] - cell[:, 0, 0]], axis=-1
        )
        return max(select_supersampling(np.median(sides, axis=1).max() / self.step), 1)

    def interpolate_mesh(
        self, index: int, output_xy: Float[np.ndarray, "*points 2"]
    ) -> Float[np.ndarray, "*points 2"]:
        """Returns the source positions of `output_xy`, extrapolating beyond the last nodes."""
        mesh = self.source_xy[index]
        position = output_xy / self.step
        first = np.clip(np.floor(position), 0, np.array(mesh.shape[1::-1]) - 2).astype(int)
        (x, y), (j, i) = np.moveaxis(position - first, -1, 0)[..., None], np.moveaxis(first, -1, 0)
        upper, lower = ((1 - x) * mesh[row, j] + x * mesh[row, j + 1] for row in (i, i + 1))
        return (1 - y) * upper + y * lower

    def map_uv(self, index: int, output_uv: np.ndarray) -> np.ndarray:
        """Like `interpolate_mesh`, in coordinates from -1 to 1, which suit any resolution."""
        source_xy = self.interpolate_mesh(index, convert_to_pixels(output_uv, self.output_size))
        return convert_to_uv(source_xy, self.source_size)

    def _compute_dense_map(self, index: int, source_size: Size, supersampling: int) -> np.ndarray:
        """Interpolates each axis by a matrix product, which is much faster than `map_uv`."""
        size = self.scale_output_size(source_size)
        mesh_xy = convert_to_pixels(
            convert_to_uv(self.source_xy[index], self.source_size), source_size
        )
        along_x, along_y = (
            _build_linear_weights(length * supersampling, saved_length, self.step, node_count)
            for length, saved_length, node_count in zip(
                size, self.output_size, mesh_xy.shape[1::-1], strict=True
            )
        )
        rows = (along_x @ mesh_xy).reshape(len(mesh_xy), -1).astype(np.float32)
        xy = (along_y.astype(np.float32) @ rows).reshape(len(along_y), len(along_x), 2)
        if area := self.scale_active_area(size):
            identity = convert_to_pixels(compute_cell_centres(*xy.shape[:2]), source_size)
            active = ActiveArea(*(supersampling * x for x in area)).get_slices(((1, 1), (0, 0)))
            identity[active] = xy[active]
            return identity.astype(np.float32)
        return xy

    def _is_in_bars(self, xy: np.ndarray) -> np.ndarray:
        top, left, height, width = self.active_area
        return (np.abs(convert_to_uv(xy - (left, top), (width, height))) > 1).any(axis=-1)


def _build_linear_weights(
    sample_count: int, length: int, step: int, node_count: int
) -> Float[np.ndarray, "samples nodes"]:
    """For `sample_count` equal samples of an axis of `length` pixels, with a node every `step`."""
    positions = ((np.arange(sample_count) + 0.5) * length / sample_count - 0.5) / step
    first = np.clip(np.floor(positions), 0, node_count - 2).astype(int)
    fractions, nodes = (positions - first)[:, None], np.eye(node_count)
    return (1 - fractions) * nodes[first] + fractions * nodes[first + 1]
