"""Exports a model as a `jax.export` artifact, which runs without jaxcam."""

import inspect
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxcam.config import suggest_name
from jaxcam.errors import JaxcamError
from jaxcam.registry import Model, load
from jaxcam.serving import ServingFunction

DEFAULT_PLATFORMS = "cpu", "cuda", "tpu"
_PLATFORMS = *DEFAULT_PLATFORMS, "rocm"


def export_model(
    model: Model | str | Path,
    size: tuple[int, int] | None = None,
    platforms: Sequence[str] = DEFAULT_PLATFORMS,
    **options: Any,  # noqa: ANN401
) -> jax.export.Exported:
    """Returns `model` with its weights as constants, and a symbolic batch axis `n`.

    Args:
        model: A loaded model, a shipped name or a path.
        size: The (width, height) of the frames. The default is (448, 256) for interpolation and
            (640, 360) for homography.
        platforms: Any of "cpu", "cuda", "rocm" and "tpu". None of them needs to be present.
        **options: `dtype`; `quality` for interpolation; for focus, `streaming` and the options of
            `smooth_lens`. They are constants of the artifact.
    """
    platforms = list(dict.fromkeys([platforms] if isinstance(platforms, str) else platforms))
    for platform in platforms or [""]:
        if platform not in _PLATFORMS:
            raise JaxcamError(
                f"unknown platform {platform!r}; {suggest_name(platform, _PLATFORMS)}"
            )
    model = model if isinstance(model, Model) else load(model)
    serving = build_serving_function(model, size=size, **options)
    # Host arrays are not tied to a device or a sharding.
    params = jax.device_get(model.params)

    def run_model(*inputs: jax.Array) -> Any:  # noqa: ANN401
        return serving.function(jax.tree.map(jax.numpy.asarray, params), *inputs)

    return jax.export.export(jax.jit(run_model), platforms=platforms)(*serving.build_input_specs())


def build_serving_function(model: Model, **options: Any) -> ServingFunction:  # noqa: ANN401
    """Passes the `options` that are not None to the builder of the model's system."""
    if not (import_builder := model.spec.import_serving_builder):
        raise JaxcamError(f"the {model.system} system has no serving function")
    build = import_builder()
    options = {name: value for name, value in options.items() if value is not None}
    _, *known_names = inspect.signature(build).parameters
    for name in options:
        if name not in known_names:
            raise JaxcamError(
                f"{model.system} has no option {name}; {suggest_name(name, known_names)}"
            )
    if "size" in options:
        options["size"] = _parse_size(options["size"])
    return build(model, **options)


def _parse_size(size: Any) -> tuple[int, int]:  # noqa: ANN401
    message = f"size must be two positive integers (width, height), got {size!r}"
    try:
        width, height = map(operator.index, size)
    except (TypeError, ValueError) as error:
        raise JaxcamError(message) from error
    if min(width, height) < 1:
        raise JaxcamError(message)
    return width, height
