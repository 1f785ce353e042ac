"""Pixel formats, and conversions between FFmpeg's frames and NumPy planes."""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from jaxcam.io.video.clip import FULL_PLANE, Colour, PlaneGeometry, VideoFormat

# Without these flags, swscale's conversions are one or two levels too dark.
ACCURATE_BICUBIC = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

_PLANAR_INTEGER = re.compile(r"(yuv[aj]?4\d\dp|gbra?p|gray)((9|1\d)le)?")
# AVChromaLocation: the position of a chroma sample in its block of luma pixels, from 0 to 1.
_CHROMA_SITES = {1: (0, 0.5), 2: (0.5, 0.5), 3: (0, 0), 4: (0.5, 0), 5: (0, 1), 6: (0.5, 1)}
# From AVColorSpace to the matrices that PyAV converts between.
_MATRICES = {1: Colorspace.ITU709, 5: Colorspace.ITU601, 6: Colorspace.ITU601, 9: Colorspace.BT2020}


def get_bit_depth(pixel_format: str) -> int:
    return max(component.bits for component in av.VideoFormat(pixel_format).components)


def get_subsampling_xy(pixel_format: str) -> tuple[int, int]:
    """Returns the number of luma pixels per chroma sample along x and y."""
    descriptor = av.VideoFormat(pixel_format)
    return 16 // descriptor.chroma_width(16), 16 // descriptor.chroma_height(16)


def get_plane_geometry(video: VideoFormat) -> list[PlaneGeometry]:
    step_x, step_y = get_subsampling_xy(video.pixel_format)
    # Untagged JPEG-range video is centre-sited, like JPEG; other video is left-sited.
    default_location = 2 if video.pixel_format.startswith("yuvj") else 1
    site_x, site_y = _CHROMA_SITES[video.chroma_location or default_location]
    chroma = (step_x, step_y), (site_x * (step_x - 1), site_y * (step_y - 1))
    plane_count = len(av.VideoFormat(video.pixel_format).components)
    return [FULL_PLANE, chroma, chroma, FULL_PLANE][:plane_count]


def get_planar_format(pixel_format: str) -> str:
    """Returns the format with one plane per channel that stores `pixel_format` without loss."""
    descriptor = av.VideoFormat(pixel_format)
    depth = get_bit_depth(pixel_format)
    if _PLANAR_INTEGER.fullmatch(pixel_format):
        return pixel_format
    # Grey with alpha has no planar format.
    has_grey_and_alpha = len(descriptor.components) == 2
    if descriptor.is_rgb or descriptor.has_palette or has_grey_and_alpha:
        return get_planar_rgb_format(depth, alpha=has_alpha(pixel_format))
    return get_yuv_format(get_subsampling_xy(pixel_format), depth, alpha=has_alpha(pixel_format))


def get_planar_rgb_format(depth: int, *, alpha: bool) -> str:
    return ("gbrap" if alpha else "gbrp") + ("" if depth <= 8 else "16le")


def get_yuv_format(subsampling: tuple[int, int], depth: int, *, alpha: bool = False) -> str:
    layout = {(2, 2): "420", (2, 1): "422", (4, 1): "422", (4, 4): "420"}.get(subsampling, "444")
    stored_depth = next((bits for bits in (8, 10, 12) if bits >= depth), 16)
    return f"yuv{'a' * alpha}{layout}p" + ("" if stored_depth == 8 else f"{stored_depth}le")


def is_yuv(pixel_format: str) -> bool:
    """Includes the semi-planar formats of hardware codecs, such as nv12 and p010le."""
    descriptor = av.VideoFormat(pixel_format)
    return len(descriptor.components) >= 3 and not descriptor.is_rgb


def has_alpha(pixel_format: str) -> bool:
    descriptor = av.VideoFormat(pixel_format)
    return descriptor.has_palette or len(descriptor.components) in (2, 4)


def has_transparent_pixel(planes: tuple[np.ndarray, ...], pixel_format: str) -> bool:
    if len(planes) < 4:
        return False
    # Encoders extend 8-bit alpha by a shift, which leaves opaque just under the maximum.
    return bool(planes[3].min() < 255 << (get_bit_depth(pixel_format) - 8))


def crop_margins(planes: tuple[np.ndarray, ...], video: VideoFormat) -> tuple[np.ndarray, ...]:
    """Removes `video.margins`, which must start on a chroma sample, from a stored frame."""
    if not any(video.margins):
        return planes
    top, _, left, _ = video.margins
    bottom, right = top + video.height, left + video.width
    return tuple(
        plane[top // step_y : -(-bottom // step_y), left // step_x : -(-right // step_x)]
        for plane, ((step_x, step_y), _) in zip(planes, get_plane_geometry(video), strict=True)
    )


def get_planes(frame: av.VideoFrame) -> tuple[np.ndarray, ...]:
    """Returns views of a planar frame's memory."""
    dtype = np.uint8 if frame.format.components[0].bits <= 8 else np.uint16
    return tuple(_to_array_view(plane, dtype) for plane in frame.planes)


def to_av_frame(planes: tuple[np.ndarray, ...], video: VideoFormat) -> av.VideoFrame:
    frame = av.VideoFrame(video.width, video.height, video.pixel_format)
    for target, source in zip(get_planes(frame), planes, strict=True):
        target[:] = source
    for name, value in video.colour._asdict().items():
        setattr(frame, name, value)
    return frame


def convert_frames(frames: Iterable[av.VideoFrame], video: VideoFormat) -> Iterator[av.VideoFrame]:
    """Converts to `video`'s stored size, format, range and matrix, which a stream can change."""
    top, bottom, left, right = video.margins
    reformatter, size = (
        VideoReformatter(),
        (left + video.width + right, top + video.height + bottom),
    )
    for frame in frames:
        colour_options = _get_colour_conversion(frame, video.colour)
        yield reformatter.reformat(
            frame, *size, video.pixel_format, interpolation=ACCURATE_BICUBIC, **colour_options
        )


def _get_colour_conversion(frame: av.VideoFrame, colour: Colour) -> dict[str, Any]:
    """Returns the options of `reformat`, which by default keeps the frame's range and matrix."""
    options: dict[str, Any] = {}
    if frame.color_range != colour.color_range:
        options["src_color_range"] = frame.color_range or ColorRange.MPEG
        options["dst_color_range"] = colour.color_range or ColorRange.MPEG
    if frame.colorspace != colour.colorspace:
        has_known_matrix = frame.colorspace in _MATRICES or frame.format.is_rgb
        if has_known_matrix and colour.colorspace in _MATRICES:
            options["dst_colorspace"] = _MATRICES[colour.colorspace]
        elif frame.format.is_rgb:
            options["dst_colorspace"] = Colorspace.DEFAULT
    return options


def convert_to_rgb(
    planes: tuple[np.ndarray, ...], video: VideoFormat, scale: float = 1
) -> np.ndarray:
    """Returns an `[H, W, 3]` uint8 image, resized by `scale`, without display rotation."""
    width, height = (max(round(scale * side), 1) for side in (video.width, video.height))
    frame = to_av_frame(planes, video).reformat(
        width, height, "rgb24", interpolation=ACCURATE_BICUBIC
    )
    return np.ascontiguousarray(frame.to_ndarray())


def convert_to_displayed_image(
    planes: tuple[np.ndarray, ...], video: VideoFormat, *, is_16_bit: bool, alpha: bool
) -> np.ndarray:
    """Returns `[H, W, 3 or 4]` RGB or RGBA, with square pixels and the display matrix applied."""
    pixel_format = get_planar_rgb_format(16 if is_16_bit else 8, alpha=alpha)
    width = max(round(video.width * video.pixel_aspect), 1)
    frame = to_av_frame(planes, video).reformat(
        width, video.height, pixel_format, interpolation=ACCURATE_BICUBIC
    )
    green, blue, red, *alpha_planes = get_planes(frame)
    return apply_display_matrix(np.dstack([red, green, blue, *alpha_planes]), video)


def apply_display_matrix(image: np.ndarray, video: VideoFormat) -> np.ndarray:
    """Returns a view of a stored `[H, W, ...]` image, rotated and mirrored as it is displayed."""
    matrix = video.side_data.get("DISPLAYMATRIX")
    # A stored point (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack("9i", matrix)[:5] if matrix else (1, 0, 0, 0, 1)
    image, x_scale, y_scale = (image.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (image, a, d)
    return image[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]


def split_rgb_planes(rgb: np.ndarray) -> tuple[np.ndarray, ...]:
    """Splits an `[H, W, 3 or 4]` image into the plane order of the gbrp and gbrap formats."""
    return tuple(rgb[..., channel] for channel in (1, 2, 0, 3)[: rgb.shape[-1]])


def _to_array_view(plane: VideoPlane, dtype: type) -> np.ndarray:
    rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
    # Bottom-up formats, such as uncompressed AVI, have a negative line size.
    return rows[:: 1 if plane.line_size > 0 else -1, : plane.width]
