"""The matrices of a burst or a video, and their JSON form."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np

from jaxcam.homography.config import ShapeHW
from jaxcam.homography.coverage import Rectangle, find_common_rectangle
from jaxcam.homography.merging import PixelFormat
from jaxcam.homography.result import MIN_CONFIDENCE, Matrix
from jaxcam.io.outputs import wrap_write_errors, write_atomically


@dataclass
class View:
    """One image or frame. The defaults describe the reference."""

    source: Path
    shape_hw: ShapeHW
    time_s: float | None = None
    matrix: Matrix = field(default_factory=lambda: np.eye(3))
    """Maps the reference's points to this image's."""
    confidence: float = 1.0
    method: str = "reference"
    output: Path | None = None
    page: int | None = None
    """From 0, if `source` has several pages."""
    pixel_format: PixelFormat | None = None
    """None for a frame of a video."""

    @property
    def name(self) -> str:
        return str(self.source) if self.page is None else f"{self.source}, page {self.page}"

    @property
    def is_trusted(self) -> bool:
        return self.confidence >= MIN_CONFIDENCE

    @property
    def warp_matrix(self) -> Matrix:
        """`matrix` if it is trusted, and otherwise the identity."""
        return self.matrix if self.is_trusted else np.eye(3)

    def to_record(self, format_path: Callable[[Path], str]) -> dict[str, object]:
        timestamp = {} if self.time_s is None else {"time_s": self.time_s}
        return {
            "source": format_path(self.source),
            **({} if self.page is None else {"page": self.page}),
            **timestamp,
            "width": self.shape_hw[1],
            "height": self.shape_hw[0],
            "matrix": self.matrix.tolist(),
            "confidence": self.confidence,
            "trusted": self.is_trusted,
            "method": self.method,
            "output": self.output and format_path(self.output),
        }


@dataclass
class Report:
    views: list[View]
    reference_index: int
    crop: Rectangle | None = None
    merged: Path | None = None

    @property
    def window(self) -> Rectangle:
        """The part of the reference that the outputs show."""
        return self.crop or Rectangle(0, 0, *self.views[self.reference_index].shape_hw[::-1])

    def crop_to_common_area(self, *, multiple: int = 1) -> None:
        footprints = ((view.matrix, view.shape_hw) for view in self.views if view.is_trusted)
        reference_hw = self.views[self.reference_index].shape_hw
        self.crop = find_common_rectangle(footprints, reference_hw, multiple=multiple)

    def to_json(self, format_path: Callable[[Path], str] = str) -> str:
        crop = self.crop and self.crop._asdict()
        # One line for each image keeps a long video's file short, and searchable with grep.
        images = ",\n".join(f"  {json.dumps(view.to_record(format_path))}" for view in self.views)
        header = f'"reference": {self.reference_index}, "crop": {json.dumps(crop)}'
        if self.merged:
            header += f', "merged": {json.dumps(format_path(self.merged))}'
        return f'{{{header}, "images": [\n{images}\n]}}\n'

    def write_json(self, target: Path, *, force: bool) -> None:
        """Paths are relative to `target`, so that the file can be moved with them, and shared."""
        text = self.to_json(cache(partial(_format_relative_path, target.parent.resolve())))
        with write_atomically(target, force=force) as temporary_path, wrap_write_errors(target):
            temporary_path.write_text(text, encoding="utf-8")


def _format_relative_path(directory: Path, path: Path) -> str:
    try:
        return Path(os.path.relpath(path.parent.resolve() / path.name, directory)).as_posix()
    except ValueError:
        # On Windows, no relative path leads to another drive.
        return path.name
