"""Spherical and stereo metadata: from FFmpeg's side data to the form that each container stores."""

import logging
import struct
from pathlib import Path
from typing import NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import VideoFormat
from jaxcam.io.video.matroska_metadata import encode_element
from jaxcam.io.video.mp4_boxes import encode_box

_log = logging.getLogger(__name__)

# AVSphericalProjection.
_EQUIRECTANGULAR, _CUBEMAP, _EQUIRECTANGULAR_TILE, _HALF_EQUIRECTANGULAR, _RECTILINEAR = range(5)
# From AVStereo3DType to Matroska's modes, with the left view first and with the right view first.
_MATROSKA_STEREO_MODES = {
    1: ("left_right", "right_left"),
    2: ("top_bottom", "bottom_top"),
    4: ("checkerboard_lr", "checkerboard_rl"),
    6: ("row_interleaved_lr", "row_interleaved_rl"),
    7: ("col_interleaved_lr", "col_interleaved_rl"),
}
_ST3D_MODES = {"top_bottom": 1, "left_right": 2}
_VERSION_AND_FLAGS = bytes(4)
_PROJECTION_ID, _PROJECTION_TYPE_ID, _PROJECTION_PRIVATE_ID = b"\x76\x70", b"\x76\x71", b"\x76\x72"
_POSE_IDS = b"\x76\x73", b"\x76\x74", b"\x76\x75"


class _Projection(NamedTuple):
    is_cubemap: bool
    pose: list[int]
    """Yaw, pitch and roll, in degrees times 2 ** 16."""
    layout: bytes
    """The body of the `cbmp` or `equi` box, which Matroska stores too."""


def check_flat(path: Path, video: VideoFormat, operation: str) -> None:
    """Rejects 360-degree and stereo video, which `operation` would warp as one flat image."""
    if _is_spherical(video) or _is_stereo(video):
        layout = "360-degree or another spherical" if _is_spherical(video) else "stereo"
        raise JaxcamError(
            f"{path} is {layout} video, but {operation} requires a flat image; "
            "export a single flat view first"
        )


def warn_projection_omitted(target: Path, video: VideoFormat) -> None:
    """For a `target` that can store neither a spherical projection nor a stereo layout."""
    if _is_spherical(video) or _is_stereo(video):
        _warn_omitted(target, "spherical or stereo video")


def get_matroska_tags(target: Path, video: VideoFormat) -> dict[str, str]:
    """Returns the stream tags that FFmpeg converts to track elements. Warns about the rest."""
    mode = _get_stereo_mode(video)
    # WebM allows only these.
    if target.suffix.lower() == ".webm" and mode and not {"left", "top"} & set(mode.split("_")):
        mode = None
    if _is_stereo(video) and not mode:
        _warn_omitted(target, "this stereo layout")
    return {"stereo_mode": mode} if mode else {}


def encode_sample_entry_boxes(target: Path, video: VideoFormat) -> bytes:
    """Returns the boxes of Google's Spherical Video V2. Warns about what they cannot store."""
    boxes = b""
    if mode := _ST3D_MODES.get(_get_stereo_mode(video) or ""):
        boxes += encode_box(b"st3d", _VERSION_AND_FLAGS, bytes([mode]))
    elif _is_stereo(video):
        _warn_omitted(target, "this stereo layout")
    if projection := _get_projection(target, video):
        header = encode_box(b"prhd", _VERSION_AND_FLAGS, struct.pack(">3i", *projection.pose))
        layout = encode_box(b"cbmp" if projection.is_cubemap else b"equi", projection.layout)
        tool = encode_box(b"svhd", _VERSION_AND_FLAGS, b"jaxcam\0")
        boxes += encode_box(b"sv3d", tool, encode_box(b"proj", header, layout))
    return boxes


def encode_video_elements(target: Path, video: VideoFormat) -> bytes:
    """Returns Matroska's Projection element, if any. Warns about what it cannot store."""
    if not (projection := _get_projection(target, video)):
        return b""
    if "DISPLAYMATRIX" in video.side_data:
        # The muxer stores a display rotation in that element.
        _warn_omitted(target, "a rotated spherical video")
        return b""
    return encode_element(
        _PROJECTION_ID,
        encode_element(_PROJECTION_TYPE_ID, bytes([2 if projection.is_cubemap else 1])),
        encode_element(_PROJECTION_PRIVATE_ID, projection.layout),
        *(
            encode_element(element_id, struct.pack(">d", angle / 2**16))
            for element_id, angle in zip(_POSE_IDS, projection.pose, strict=True)
        ),
    )


def _get_projection(target: Path, video: VideoFormat) -> _Projection | None:
    """Converts an AVSphericalMapping. Warns if Spherical Video V2 has no such projection."""
    if not _is_spherical(video):
        return None
    fields = struct.unpack_from("4i5I", video.side_data["SPHERICAL"])
    projection, *pose, left, top, right, bottom, padding = fields
    if projection == _CUBEMAP:
        return _Projection(True, pose, _VERSION_AND_FLAGS + struct.pack(">2I", 0, padding))
    if projection == _HALF_EQUIRECTANGULAR:
        # The bounds are fractions of 2 ** 32.
        left = right = 2**30
    elif projection not in (_EQUIRECTANGULAR, _EQUIRECTANGULAR_TILE):
        _warn_omitted(target, "this spherical projection")
        return None
    bounds = struct.pack(">4I", top, bottom, left, right)
    return _Projection(False, pose, _VERSION_AND_FLAGS + bounds)


def _is_spherical(video: VideoFormat) -> bool:
    mapping = video.side_data.get("SPHERICAL")
    return bool(mapping) and struct.unpack_from("i", mapping)[0] != _RECTILINEAR


def _is_stereo(video: VideoFormat) -> bool:
    return _get_stereo_fields(video)[0] != 0


def _get_stereo_mode(video: VideoFormat) -> str | None:
    stereo_type, flags = _get_stereo_fields(video)
    return _MATROSKA_STEREO_MODES.get(stereo_type, (None, None))[flags & 1]


def _get_stereo_fields(video: VideoFormat) -> tuple[int, ...]:
    """Returns the type and the flags of an AVStereo3D."""
    return struct.unpack_from("2i", video.side_data.get("STEREO3D", bytes(8)))


def _warn_omitted(target: Path, description: str) -> None:
    _log.warning("%s cannot store the metadata of %s, which is omitted", target, description)
