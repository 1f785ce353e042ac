"""Gyro tracks inside videos: GoPro's GPMF, and Camera Motion Metadata (CAMM)."""

from contextlib import closing
from pathlib import Path

from jaxcam.io import limits
from jaxcam.io.gyro import camm, gopro, gpmf
from jaxcam.io.gyro.log import GyroLog
from jaxcam.io.video.mp4_boxes import is_mp4

_MATCHERS_BY_READER = {gopro.read_track: gpmf.is_gpmf, camm.read_track: camm.is_camm}


def read_embedded(video: Path) -> GyroLog | None:
    """Returns the first track with gyro samples, or None if there is none (as with GPS only)."""
    if not is_mp4(video):
        return None
    # Imported here so that reading text logs does not load PyAV.
    from jaxcam.io.video.data_tracks import identify_tracks, read_packets

    for stream_index, read_track in identify_tracks(video, _MATCHERS_BY_READER).items():
        with closing(read_packets(video, stream_index, limits.LOG)) as packets:
            if log := read_track(video, packets):
                return log
    return None
