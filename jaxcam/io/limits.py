"""Size limits for inputs. Each is checked against a header or a file size, before decoding."""

from pathlib import Path
from typing import NamedTuple

from jaxcam.errors import JaxcamError


class Limit(NamedTuple):
    """A `maximum` in pixels or bytes. Messages state it in millions, which `unit` names."""

    maximum: int
    unit: str
    description: str

    def __str__(self) -> str:
        return f"the limit of {self.maximum / 1e6:,g} {self.unit} for {self.description}"

    def check_pixels(self, path: Path, width: int, height: int) -> None:
        if width * height > self.maximum:
            raise JaxcamError(f"{path} is {width}x{height}, which is over {self}")

    def check_bytes(self, path: Path, size: int) -> None:
        if size > self.maximum:
            raise JaxcamError(f"{path} is over {self}")


# 17K cinema has 141 megapixels, and a pixel-shift photograph 400.
FRAME = Limit(160 * 10**6, "megapixels", "a video frame")
IMAGE = Limit(500 * 10**6, "megapixels", "an image")
# Ten hours at 2 kHz take about 3,500 MB as a .gcsv.
LOG = Limit(4000 * 10**6, "MB", "a gyro log")
# A day of rpicam's JSON at 30 fps.
RECORDS = Limit(2000 * 10**6, "MB", "a lens log or a JSON log")
LIST = Limit(500 * 10**6, "MB", "a list")
WEIGHTS = Limit(4000 * 10**6, "MB", "weights")
SETTINGS = Limit(16 * 10**6, "MB", "a config, a lens profile or a label")
PROFILES = Limit(100 * 10**6, "MB", "saved profiles")
MAX_COLUMNS = 2000
