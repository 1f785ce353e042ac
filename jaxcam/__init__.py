"""Camera and video models in pure functional JAX.

Names are imported on first use, so that importing the package loads nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxcam.errors import JaxcamError

if TYPE_CHECKING:
    from jaxcam import ops
    from jaxcam.composition import stabilize_video
    from jaxcam.export import export_model
    from jaxcam.focus.inference import LensStream, smooth_lens
    from jaxcam.homography.conversion import convert_homogan_checkpoint
    from jaxcam.homography.files import align_images, align_video
    from jaxcam.homography.inference import estimate_homography
    from jaxcam.interpolation.inference import extrapolate, interpolate
    from jaxcam.interpolation.losses import texture_consistency_loss
    from jaxcam.interpolation.pipeline import interpolate_video
    from jaxcam.interpolation.user_system import define_interpolator
    from jaxcam.profiling.measurement import profile
    from jaxcam.registry import SystemSpec, load, register_system, save_model
    from jaxcam.stabilization.inference import estimate_warps, stabilize
    from jaxcam.stabilization.warp_loading import load_warps
    from jaxcam.stabilization.warps import Warps
    from jaxcam.training.runs import train_model, validate_model
    from jaxcam.training.task import LossOutput, NetworkTask
    from jaxcam.training.user_system import define_system

__version__ = "0.1.0"

__all__ = [
    "JaxcamError",
    "LensStream",
    "LossOutput",
    "NetworkTask",
    "SystemSpec",
    "Warps",
    "align_images",
    "align_video",
    "convert_homogan_checkpoint",
    "define_interpolator",
    "define_system",
    "estimate_homography",
    "estimate_warps",
    "export_model",
    "extrapolate",
    "interpolate",
    "interpolate_video",
    "load",
    "load_warps",
    "ops",
    "profile",
    "register_system",
    "save_model",
    "smooth_lens",
    "stabilize",
    "stabilize_video",
    "texture_consistency_loss",
    "train_model",
    "validate_model",
]

_MODULE_NAMES = {
    "LensStream": "jaxcam.focus.inference",
    "align_images": "jaxcam.homography.files",
    "align_video": "jaxcam.homography.files",
    "convert_homogan_checkpoint": "jaxcam.homography.conversion",
    "estimate_homography": "jaxcam.homography.inference",
    "extrapolate": "jaxcam.interpolation.inference",
    "interpolate": "jaxcam.interpolation.inference",
    "interpolate_video": "jaxcam.interpolation.pipeline",
    "texture_consistency_loss": "jaxcam.interpolation.losses",
    "load": "jaxcam.registry",
    "smooth_lens": "jaxcam.focus.inference",
    "profile": "jaxcam.profiling.measurement",
    "stabilize": "jaxcam.stabilization.inference",
    "stabilize_video": "jaxcam.composition",
    "estimate_warps": "jaxcam.stabilization.inference",
    "Warps": "jaxcam.stabilization.warps",
    "load_warps": "jaxcam.stabilization.warp_loading",
    "define_interpolator": "jaxcam.interpolation.user_system",
    "define_system": "jaxcam.training.user_system",
    "export_model": "jaxcam.export",
    "save_model": "jaxcam.registry",
    "register_system": "jaxcam.registry",
    "SystemSpec": "jaxcam.registry",
    "train_model": "jaxcam.training.runs",
    "validate_model": "jaxcam.training.runs",
    "LossOutput": "jaxcam.training.task",
    "NetworkTask": "jaxcam.training.task",
}


def __getattr__(name: str) -> object:
    if name == "ops":
        return import_module("jaxcam.ops")
    if name in _MODULE_NAMES:
        return getattr(import_module(_MODULE_NAMES[name]), name)
    raise AttributeError(f"module 'jaxcam' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
