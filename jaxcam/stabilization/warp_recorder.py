"""Collects a stream of warps, and the motion that they cancel, as `Warps`."""

from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from jaxcam.io.outputs import wrap_write_errors
from jaxcam.runtime.executor import Executor
from jaxcam.stabilization import steps
from jaxcam.stabilization.analysis import MotionChunk
from jaxcam.stabilization.correction import fit_rigid_motion
from jaxcam.stabilization.framing import FramedWarp
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.letterbox import ActiveArea
from jaxcam.stabilization.mesh_rendering import (
    MappingItemBuilder,
    build_mesh_nodes,
    convert_to_pixels,
    convert_to_uv,
)
from jaxcam.stabilization.rendering import select_mesh_step
from jaxcam.stabilization.trajectory import build_trajectory
from jaxcam.stabilization.warps import Size, Warps


class WarpRecorder:
    """For frames of `layout`, of which `area` is stabilized, and the option `size`.

    The meshes go to `spool`, an empty temporary file, so that memory does not grow with them.
    """

    def __init__(
        self,
        executor: Executor,
        spool: IO[bytes],
        layout: FrameLayout,
        area: ActiveArea | None,
        size: Size | None,
    ) -> None:
        self._executor, self._spool, self._source = executor, spool, layout
        self._output = output = layout.resize_frame(size)
        self._source_area = area or ActiveArea(0, 0, layout.height, layout.width)
        self._output_area = (
            ActiveArea(0, 0, output.height, output.width) if size else self._source_area
        )
        self._step = select_mesh_step(output)
        nodes_xy = build_mesh_nodes((output.height, output.width), self._step)
        self._nodes_uv = convert_to_uv(
            nodes_xy - self._output_area.corner_xy, self._output_area.size
        )
        display_size = np.multiply(self._source_area.size, (layout.pixel_aspect, 1))
        self._half_size = display_size / np.linalg.norm(display_size)
        self._motions = [np.zeros((1, 3))]
        self._rows: list[tuple[float, ...]] = []

    def record_motion(self, chunks: Iterable[MotionChunk]) -> Iterator[MotionChunk]:
        """Yields `chunks` unchanged."""
        for chunk in chunks:
            velocity = build_trajectory(chunk.pairs, self._half_size).velocity
            self._motions.append(fit_rigid_motion(velocity, self._half_size))
            yield chunk

    def record_warps(self, warps: Iterable[FramedWarp]) -> Iterator[FramedWarp]:
        """Yields `warps` unchanged."""
        step = self._executor.bind_step(steps.map_to_source)
        build_item = MappingItemBuilder(self._executor, [self._nodes_uv])
        area = self._source_area
        for warp, (mesh_uv,) in step.read_results(
            step.map_items((x, build_item(x)) for x in warps)
        ):
            mesh_xy = convert_to_pixels(mesh_uv, area.size) + area.corner_xy
            with wrap_write_errors("a temporary file for the warps"):
                self._spool.write(mesh_xy.astype(np.float32).tobytes())
                self._spool.flush()
            planned = warp.refined.planned
            x, y, roll = fit_rigid_motion(
                planned.field_uv[None] * self._half_size, self._half_size
            )[0]
            roll_rad = roll / planned.crop + warp.view.roll_rad
            self._rows.append((warp.time_s, planned.shot, warp.view.crop, x, y, roll_rad))
            yield warp

    def build_warps(self) -> Warps:
        """Returns what was recorded. Its `source_xy` maps `spool` into memory."""
        rows = np.array(self._rows)
        shots = rows[:, 1].astype(int)
        # The image moves opposite to the camera.
        path = -np.concatenate(self._motions).cumsum(axis=0)
        path -= path[np.searchsorted(shots, shots)]
        units = np.r_[self._source_area.size / (2 * self._half_size), 1]
        return Warps(
            source_xy=np.memmap(
                self._spool, np.float32, "r", shape=(len(rows), *self._nodes_uv.shape)
            ),
            step=self._step,
            source_size=self._source.size,
            output_size=self._output.size,
            active_area=tuple(self._output_area),
            times_s=rows[:, 0],
            shots=shots,
            crops=rows[:, 2],
            camera_path=path * units,
            stabilized_path=(path + rows[:, 3:]) * units,
        )
