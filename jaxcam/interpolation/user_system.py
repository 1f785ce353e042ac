"""The interpolation system around a user's network."""

from dataclasses import replace

import flax.linen as nn

from jaxcam.errors import JaxcamError
from jaxcam.interpolation.user_network import UserInterpolatorConfig
from jaxcam.registry import SystemSpec, get_system_spec, register_system
from jaxcam.user_networks import derive_config_type


def define_interpolator(
    name: str, network: type[nn.Module], *, size_multiple: int = 1
) -> SystemSpec:
    """Registers and returns a system that is `interpolation`, except for its network.

    Args:
        name: Identifies the system in weights files.
        network: A module whose `__call__(a, b)` maps float32 `[n, H, W, 3]` frames in [0, 1] to
            the middle frame, or with `model.extrapolates` to the next. Its fields are the
            `[model]` table. A `dtype` or `remat` field and a `train` parameter are set if present.
        size_multiple: Frames are padded at the bottom and the right to a multiple of this.
    """
    if size_multiple < 1:
        raise JaxcamError(f"size_multiple must be at least 1, got {size_multiple}")
    config_type = derive_config_type(network, UserInterpolatorConfig, size_multiple=size_multiple)
    base = get_system_spec("interpolation")
    spec = replace(
        base,
        name=name,
        base=base.name,
        import_model_config_type=lambda: config_type,
        import_training_system=lambda: base.import_training_system()._replace(
            model_config_type=config_type
        ),
    )
    register_system(spec)
    return spec
