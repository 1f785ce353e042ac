"""Chooses the encoder, pixel format and options that best preserve the source."""

import logging
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import av

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import VideoFormat
from jaxcam.io.video.planes import get_bit_depth, get_subsampling_xy, get_yuv_format, has_alpha

_log = logging.getLogger(__name__)

_PRESETS = (
    *("ultrafast", "superfast", "veryfast", "faster", "fast"),
    *("medium", "slow", "slower", "veryslow", "placebo"),
)
_DEFAULT_OPTIONS = {
    "libx264": {"crf": "18", "preset": "veryfast"},
    "libx265": {"crf": "18", "preset": "veryfast"},
    "libvpx-vp9": {"crf": "24", "cpu-used": "4", "row-mt": "1"},
    "libsvtav1": {"crf": "24", "preset": "8"},
}
_MAX_CRF = {"libx264": 51, "libx265": 51, "libvpx-vp9": 63, "libsvtav1": 63} | dict.fromkeys(
    ("h264_nvenc", "hevc_nvenc"), 51
)
# Without a quality target, NVENC would encode any frame size at a fixed 2 Mbit/s.
_NVENC_DEFAULT_CQ = "19"
# ffmpeg's crf 0 is lossless only for 8-bit x264, and SVT-AV1 replaces it with its default, 35.
_LOSSLESS_PARAMETERS = {"libx264": "qp=0", "libx265": "lossless=1", "libsvtav1": "lossless=1"}
# MP4 has no codec with alpha that PyAV can encode.
_ALPHA_ENCODERS = {"mov": "prores_ks", "matroska": "ffv1", "webm": "libvpx-vp9"}
_EVEN_SIZE_ENCODERS = ("libx264", "libx265")
_MIN_HIGH_DEPTH_SIDE = 16


@dataclass(frozen=True)
class Encoding:
    """`codec`, `crf` and `preset` as in ffmpeg, but crf 0 is lossless. None selects the default."""

    codec: str | None = None
    crf: float | None = None
    preset: str | None = None


def choose_encoder(encoding: Encoding, video: VideoFormat, container_format: str) -> av.Codec:
    """Returns `encoding.codec`, or the default for the container, bit depth and alpha."""
    is_high_depth = (
        get_bit_depth(video.pixel_format) > 8
        and min(video.width, video.height) >= _MIN_HIGH_DEPTH_SIDE
    )
    if encoding.codec is not None:
        name = encoding.codec
    elif video.is_transparent and container_format in _ALPHA_ENCODERS:
        name = _ALPHA_ENCODERS[container_format]
    elif container_format == "webm":
        # PyAV's VP9 encoder is built for 8 bits only.
        name = "libsvtav1" if is_high_depth else "libvpx-vp9"
    else:
        # Phones and browsers play 10-bit video as HEVC, not as H.264.
        name = "libx265" if is_high_depth else "libx264"
    try:
        encoder = av.Codec(name, "w")
    except ValueError:
        encoder = None
    if encoder is None or encoder.type != "video":
        raise JaxcamError(f"no video encoder is named {name!r}; try {', '.join(_DEFAULT_OPTIONS)}")
    return encoder


def choose_pixel_format(encoder: av.Codec, video: VideoFormat, container_format: str) -> str:
    """Returns the source's pixel format if `encoder` supports it, or else the nearest one."""
    preferred, depth = video.pixel_format, get_bit_depth(video.pixel_format)
    supported = [descriptor.name for descriptor in encoder.video_formats or []]
    # VP9's alpha is a second stream that only Matroska stores, and few decoders read HEVC's.
    is_matroska = container_format in ("matroska", "webm")
    if encoder.name == "libx265" or (encoder.name.startswith("libvpx") and not is_matroska):
        supported = [name for name in supported if not has_alpha(name)]
    alpha = has_alpha(preferred) and any(map(has_alpha, supported))
    is_delivery_codec = encoder.name in _DEFAULT_OPTIONS or encoder.name.endswith("_nvenc")
    if not preferred.startswith("yuv") and is_delivery_codec:
        preferred = get_yuv_format((2, 2), min(depth, 10), alpha=alpha)
    if alpha and video.is_transparent:
        supported = [name for name in supported if has_alpha(name)]
    step_x, step_y = get_subsampling_xy(preferred)
    if encoder.name in _EVEN_SIZE_ENCODERS and (video.width % step_x or video.height % step_y):
        preferred = get_yuv_format((1, 1), get_bit_depth(preferred))
    if preferred in supported or not supported:
        return preferred
    nearest, _ = av.codec.find_best_pix_fmt_of_list(supported, preferred, alpha)
    assert nearest is not None
    if get_bit_depth(nearest.name) < get_bit_depth(preferred):
        _log.warning("%s cannot store %d bits; writing %s", encoder.name, depth, nearest.name)
    return nearest.name


def build_encoder_options(
    encoder: av.Codec, encoding: Encoding, video: VideoFormat
) -> dict[str, str]:
    """Returns FFmpeg's options for `encoder`. Raises JaxcamError for a bad crf or preset."""
    name = encoder.name
    options = dict(_DEFAULT_OPTIONS.get(name, {}))
    if encoding.crf is not None:
        limit = _MAX_CRF.get(name, 63)
        if not 0 <= encoding.crf <= limit:
            raise JaxcamError(f"crf must be between 0 and {limit}, got {encoding.crf:g}")
        options["crf"] = f"{encoding.crf:g}"
    if encoding.preset is not None:
        if name in ("libx264", "libx265") and encoding.preset not in _PRESETS:
            raise JaxcamError(f"no preset is named {encoding.preset!r}; try {', '.join(_PRESETS)}")
        options["preset"] = encoding.preset

    if name.endswith("_nvenc"):
        # NVENC has no crf, and reads cq=0 as "automatic".
        quality = options.pop("crf", _NVENC_DEFAULT_CQ)
        options |= {"tune": "lossless"} if quality == "0" else {"rc": "vbr", "cq": quality}

    parameters = hdr = _format_hdr_parameters(video.side_data, name)
    if encoding.crf == 0 and name in _LOSSLESS_PARAMETERS:
        parameters = [*hdr, _LOSSLESS_PARAMETERS[name]]
    elif encoding.crf == 0 and name == "libvpx-vp9":
        options["lossless"] = "1"
    if name == "libx264":
        # With no other tag to write, x264 would omit the range as well.
        range_parameters = ["videoformat=component"] if video.colour.color_range else []
        # Otherwise its AVX-512 rate control reads stale memory, and no two runs give the same file.
        options["x264-params"] = ":".join(["cpu-independent=1", *range_parameters, *parameters])
    elif name == "libx265":
        options["x265-params"] = ":".join(["log-level=none", *parameters])
    elif name == "libsvtav1":
        # This is the only way to stop it from printing its settings.
        os.environ.setdefault("SVT_LOG", "0")
        options["svtav1-params"] = ":".join(parameters)
    elif hdr:
        _log.warning("%s cannot store the mastering display and light level", name)
    return {key: value for key, value in options.items() if value}


def _format_hdr_parameters(side_data: Mapping[str, bytes], encoder: str) -> list[str]:
    """Returns the static HDR metadata in the parameter syntax of `encoder`."""
    display_key, light_key = {
        "libx265": ("master-display", "max-cll"),
        "libsvtav1": ("mastering-display", "content-light"),
    }.get(encoder, ("mastering-display", "cll"))
    parameters = []
    if display := side_data.get("MASTERING_DISPLAY_METADATA"):
        # AVMasteringDisplayMetadata: ten rationals, then whether each of two groups is set.
        *numbers, has_primaries, has_luminance = struct.unpack_from("22i", display)
        if has_primaries and has_luminance:
            values = [
                numerator / denominator
                for numerator, denominator in zip(numbers[::2], numbers[1::2], strict=True)
            ]
            units = [50_000] * 8 + [10_000] * 2
            rx, ry, gx, gy, bx, by, wx, wy, min_luminance, max_luminance = (
                f"{value:.5f}" if encoder == "libsvtav1" else round(value * unit)
                for value, unit in zip(values, units, strict=True)
            )
            colours = f"G({gx},{gy})B({bx},{by})R({rx},{ry})WP({wx},{wy})"
            parameters.append(f"{display_key}={colours}L({max_luminance},{min_luminance})")
    if light := side_data.get("CONTENT_LIGHT_LEVEL"):
        peak, average = struct.unpack_from("2I", light)
        parameters.append(f"{light_key}={peak},{average}")
    return parameters
