"""The `model` and `task` tables of a focus config, and the system's constants."""

from dataclasses import dataclass
from typing import Literal

from jaxcam.config import make_bounded_field, suggest_name
from jaxcam.errors import JaxcamError

FPS = 30.0
"""The rate at which the networks run. Each of their time steps is called a tick."""
MIN_FPS, MAX_FPS = 0.1, 10_000
DEFAULT_STRENGTH = 0.5
FRAME_UNROLL = 8
"""Of scans over frames on accelerators. More saves few launches, and compiles more slowly."""

TRAINING_CONTROLLERS = "peak", "phase", "scan", "wobble"
HELD_OUT_CONTROLLER = "climb"
CONTROLLER_NAMES = *TRAINING_CONTROLLERS, HELD_OUT_CONTROLLER


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["tracker", "blstm", "ulstm"] = "tracker"
    units: int = make_bounded_field(32, 1, 4096)
    window: int = make_bounded_field(20, 2, 1024)
    """The number of frames that a blstm or ulstm reads."""


@dataclass(frozen=True)
class TaskConfig:
    teacher: Literal["sharpness", "moving_average", "savitzky_golay"] = "sharpness"
    """The filter to imitate. With "sharpness", the loss is the simulated blur instead."""
    frames: int = make_bounded_field(256, 8)
    """The length of each clip."""
    skipped_frames: int = make_bounded_field(0, 0)
    """Frames at each end of a clip that are input to the teacher but not to the network."""
    travel_cost: float = make_bounded_field(4.0, 0)
    """The loss per dioptre of travel at the default strength, in frames of full blur."""
    travel_cost_range: float = make_bounded_field(64.0, 1)
    """The ratio of the travel cost at strength 1 to that at strength 0."""
    distance_cost: float = make_bounded_field(0.4, 0)
    """The loss per frame and dioptre from the peak. Far from it, sharpness has no gradient."""
    speed_cost: float = make_bounded_field(0.0, 0)
    """The weight of each frame's squared displacement, which spreads a refocus over frames."""
    refocuses: int = make_bounded_field(0, 0, 64)
    """The maximum number of lasting subject changes in a clip. With 0, all jumps are transient."""
    controllers: tuple[str, ...] = TRAINING_CONTROLLERS
    validation_clips: int = make_bounded_field(512, 1)
    logs: str = ""
    """A directory of lens logs that replaces the simulated scenes. It requires a filter teacher."""
    steps_per_dioptre: float = make_bounded_field(0.0, 0)
    """The scale of logs that are in motor steps."""

    def __post_init__(self) -> None:
        for name in self.controllers or [""]:
            if name not in CONTROLLER_NAMES:
                hint = suggest_name(name, CONTROLLER_NAMES)
                raise JaxcamError(f"task.controllers has unknown controller {name!r}; {hint}")
        if self.frames < (min_frames := 2 * self.skipped_frames + 2):
            raise JaxcamError(
                f"task.skipped_frames={self.skipped_frames} requires task.frames of at least "
                f"{min_frames}, got {self.frames}"
            )
        if self.logs and self.teacher == "sharpness":
            raise JaxcamError("task.logs contain no sharpness; set task.teacher=moving_average")
