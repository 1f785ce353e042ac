"""Creates and inspects media files with PyAV alone, independently of `jaxcam.io`."""

from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
from av.video.reformatter import Interpolation

EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
TICK = Fraction(1, 30000)


def to_grey(frames):
    return [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]


def make_numbered_frames(count, width=64, height=36):
    """Returns uniform frames whose brightness increases with the index."""
    return np.broadcast_to(
        np.linspace(30, 220, count).astype(np.uint8)[:, None, None, None], (count, height, width, 3)
    ).copy()


def make_video(
    path,
    frames,
    *,
    codec="libx264",
    pix_fmt="yuv420p",
    stamps=None,
    options=None,
    muxer=None,
    context=None,
    rotation=None,
    sound=None,
    sound_start_s=0.0,
    tone_start_s=0.2,
    tags=None,
):
    """Encodes RGB `frames`. `stamps`, in TICKs, are set on the packets and can be invalid."""
    with av.open(str(path), "w", container_options=muxer or {}) as output:
        output.metadata.update(tags or {})
        video = output.add_stream(codec, 30, options, time_base=TICK if stamps else Fraction(1, 30))
        encoder = video.codec_context
        encoder.height, encoder.width = frames.shape[1:3]
        encoder.pix_fmt = pix_fmt
        for name, value in (context or {}).items():
            setattr(encoder, name, value)
        if stamps:
            encoder.max_b_frames = 0
            is_increasing = (np.diff(stamps) > 0).all()
            decode_times = stamps if is_increasing else range(-3000, 1000 * len(stamps), 1000)
        if rotation:
            video.set_display_rotation(*rotation)
        packets = (
            _encode_tone(output, sound, sound_start_s, len(frames) / 30, tone_start_s)
            if sound
            else []
        )
        for index, rgb in enumerate([*frames, None]):
            frame = None
            if rgb is not None:
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
                frame.pts = index
            for packet in video.encode(frame):
                if stamps:
                    packet.dts = decode_times[packet.pts]
                    packet.pts, packet.duration = stamps[packet.pts], 1000
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def _encode_tone(output, codec, start_s, length_s, tone_start_s):
    """Returns the packets of `tone_start_s` of silence followed by a 1 kHz tone."""
    stream = output.add_stream(codec, 48000, layout="mono")
    time_s = np.arange(int(48000 * length_s)) / 48000
    wave = (0.5 * np.sin(2 * np.pi * 1000 * time_s) * (time_s >= tone_start_s)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
    frame.sample_rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), int(48000 * start_s)
    return [*stream.encode(frame), *stream.encode(None)]


def probe_media(path):
    with av.open(str(path)) as container:
        video = container.streams.video[0]
        frames = list(container.decode(video))
        media = SimpleNamespace(
            frames=frames,
            first=frames[0],
            rgb=np.stack(
                [frame.to_ndarray(format="rgb24", interpolation=EXACT) for frame in frames]
            ),
            times_s=np.array([frame.time for frame in frames]),
            codec=video.codec_context.codec.canonical_name,
            aspect=float(video.sample_aspect_ratio or 1),
            side_data={
                data_type.name: bytes(data) for data_type, data in frames[0].side_data.items()
            },
            tags={key.lower(): value for key, value in container.metadata.items()},
            duration_s=(container.duration or 0) / 1e6,
        )
    with av.open(str(path)) as container:
        if container.streams.audio:
            packets = list(container.demux(audio=0))
            media.sound_packets = [bytes(packet) for packet in packets if packet.size]
            media.beep_s = _find_onset_s(frame for packet in packets for frame in packet.decode())
    return media


def _find_onset_s(frames):
    for frame in frames:
        samples = frame.to_ndarray()[0]
        full_scale = np.iinfo(samples.dtype).max if samples.dtype.kind == "i" else 1
        if (loud_indices := np.flatnonzero(np.abs(samples / full_scale) > 0.2)).size:
            return frame.time + loud_indices[0] / frame.sample_rate
    return None
