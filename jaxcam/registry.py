"""The registered systems, and loading and saving their trained models."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jaxcam.config import parse_config, suggest_name
from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import wrap_write_errors, write_atomically
from jaxcam.io.weights import Weights, encode_weights, read_weights
from jaxcam.references import import_reference

if TYPE_CHECKING:
    from jaxcam.profiling.workload import Workload
    from jaxcam.serving import ServingFunction
    from jaxcam.training.task import System

SYSTEMS = ("stabilization", "interpolation", "homography", "focus")
"""The names of the built-in systems."""
# The stabilizer solves its camera path on the host, between its device steps.
_EXPORTABLE_SYSTEMS = "interpolation", "homography", "focus"
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"


class Network(Protocol):
    """The part of a Linen module that loading a model requires."""

    def init_variables(self, key: jax.Array) -> dict[str, Any]: ...

    def apply(self, variables: dict[str, Any], *inputs: Any, **options: Any) -> Any: ...  # noqa: ANN401


@dataclass(frozen=True)
class SystemSpec:
    """The entry points of one system.

    Each is behind a function without arguments, so that inference imports neither the training
    code nor the other systems.
    """

    name: str
    """The value of `system` in training configs and weights files."""
    import_model_config_type: Callable[[], type]
    """Returns the dataclass of the `[model]` table."""
    import_model_builder: Callable[[], Callable[[Any], Network]]
    """Returns the function that builds the network from an instance of that dataclass."""
    import_training_system: Callable[[], "System"]
    import_workloads: Callable[[], Mapping[str, Callable[..., "Workload"]]] = dict
    """Returns the workload builders for `jaxcam profile`, by name."""
    import_serving_builder: Callable[[], Callable[..., "ServingFunction"]] | None = None
    """Returns the function that `jaxcam export` calls with a model and its options."""
    base: str | None = None
    """The built-in system whose functions and commands also accept this system's models."""


@dataclass(frozen=True, eq=False)
class Model:
    """`apply(params, ...)` is pure: it works under jit, vmap, grad, sharding and export."""

    system: str
    config: Any
    apply: Callable[..., Any] = field(repr=False)
    params: dict[str, Any] = field(repr=False)
    """Every Flax collection, as NumPy arrays."""

    @property
    def spec(self) -> SystemSpec:
        return get_system_spec(self.system)

    def replace(self, *, params: dict[str, Any]) -> "Model":
        """Returns this model with other `params`."""
        return replace(self, params=params)


_specs = {
    name: SystemSpec(
        name,
        import_model_config_type=partial(resolve_name, f"jaxcam.{name}.model:ModelConfig"),
        import_model_builder=partial(resolve_name, f"jaxcam.{name}.model:build_model"),
        import_training_system=partial(resolve_name, f"jaxcam.{name}.task:SYSTEM"),
        import_workloads=partial(resolve_name, f"jaxcam.{name}.workloads:WORKLOADS"),
        import_serving_builder=(
            partial(resolve_name, f"jaxcam.{name}.serving:build_serving_function")
            if name in _EXPORTABLE_SYSTEMS
            else None
        ),
    )
    for name in SYSTEMS
}


def register_system(spec: SystemSpec) -> None:
    """Makes `spec.name` valid in this process's training configs and weights files.

    It replaces a user's system of that name, so that a notebook can run a definition again.
    """
    if not spec.name or ":" in spec.name:
        raise JaxcamError(f"a system's name must be non-empty and have no colon, got {spec.name!r}")
    if _specs.get(spec.name) == spec:
        return
    if spec.name in SYSTEMS:
        raise JaxcamError(f"a system named {spec.name!r} is already registered")
    _specs[spec.name] = spec
    _load_model_file.cache_clear()


def get_system_spec(name: str) -> SystemSpec:
    if name not in _specs:
        raise JaxcamError(f"unknown system {name!r}; {suggest_name(name, _specs)}")
    return _specs[name]


def resolve_system(system: str | SystemSpec) -> SystemSpec:
    """Returns a system by name. A spec, or a "package.module:SPEC" to import, is registered."""
    if isinstance(system, str) and ":" not in system:
        return get_system_spec(system)
    spec = import_reference(system) if isinstance(system, str) else system
    if not isinstance(spec, SystemSpec):
        raise JaxcamError(f"{system} must be a SystemSpec, got {type(spec).__name__}")
    register_system(spec)
    return spec


def load(name_or_path: str | Path, *, system: str | SystemSpec | None = None) -> Model:
    """Loads a trained model. It imports no code that the file names.

    Args:
        name_or_path: The name of shipped weights, such as "focus", a `.safetensors` file that
            `jaxcam train` wrote, or the workdir that contains it.
        system: For weights of a user's system that is not registered yet: its spec, or its
            "package.module:SPEC".
    """
    if system:
        return resolve_model(resolve_system(system).name, name_or_path)
    path = find_weights_file(name_or_path)
    status = path.stat()
    model = _load_model_file(path.resolve(), status.st_mtime_ns, status.st_size)
    # New dictionaries, so that assigning to one does not change the cached model.
    return model.replace(params=jax.tree.map(lambda array: array, model.params))


def save_model(model: Model, path: str | Path, *, force: bool = False) -> None:
    """Writes `model` as a `.safetensors` file that `load` and `--weights` open.

    Args:
        model: Its `params` must be finite, and have the paths and shapes that its network expects.
        path: The file to write.
        force: Whether to replace an existing file.
    """
    # Weights files hold float32, whatever an optimizer or NumPy promoted the arrays to.
    variables = jax.tree.map(_convert_to_stored_array, model.params)
    network = model.spec.import_model_builder()(model.config)
    check_variables(variables, network.init_variables, "model.params")
    content = encode_weights(Weights(model.system, asdict(model.config), variables))
    with write_atomically(Path(path), force=force) as temporary_path, wrap_write_errors(str(path)):
        temporary_path.write_bytes(content)


def _convert_to_stored_array(leaf: Any) -> np.ndarray:  # noqa: ANN401
    array = np.asarray(leaf)
    return array.astype(np.float32) if jax.dtypes.issubdtype(array.dtype, np.floating) else array


def find_weights_file(name_or_path: str | Path) -> Path:
    shipped = {path.stem: path for path in sorted(WEIGHTS_DIRECTORY.glob("*.safetensors"))}
    path = shipped.get(name_or_path, Path(name_or_path))  # pyrefly: ignore
    if path.is_dir():
        path /= "weights.safetensors"
    if not path.is_file():
        suggestion = "" if path.suffix else f"; {suggest_name(str(name_or_path), shipped)}"
        raise JaxcamError(f"there are no weights at {path}{suggestion}")
    return path


def resolve_model(system: str, weights: str | Path | Model | None) -> Model:
    """Returns the model that a `weights=` argument selects. None selects the shipped default."""
    if not weights and system not in SYSTEMS:
        raise JaxcamError(f"{system} has no shipped weights; pass --weights (weights=)")
    model = weights if isinstance(weights, Model) else load(weights or system)
    if model.system != system and model.spec.base != system:
        raise JaxcamError(f"expected weights for {system}, got weights for {model.system}")
    return model


def check_variables(
    variables: dict[str, Any],
    init_variables: Callable[[jax.Array], dict[str, Any]],
    source: str | Path,
) -> None:
    """Requires finite `variables` with the paths and shapes that `init_variables` returns.

    `source` names the file or option that they came from, for the error message.
    """
    actual: dict[str, Any] = flatten_dict(variables, sep="/")
    shapes = jax.eval_shape(lambda: init_variables(jax.random.key(0)))
    expected: dict[str, Any] = flatten_dict(shapes, sep="/")
    for name in sorted({*actual, *expected}):
        actual_shape, expected_shape = (
            f"shape {tree[name].shape}" if name in tree else "no array"
            for tree in (actual, expected)
        )
        if actual_shape != expected_shape:
            raise JaxcamError(
                f"{source} has {actual_shape} for {name}; the model needs {expected_shape}"
            )
        if not np.isfinite(actual[name]).all():
            raise JaxcamError(f"{source} has NaN or infinity in {name}")


@lru_cache(maxsize=16)
def _load_model_file(path: Path, _modified_ns: int, _size: int) -> Model:
    """Cached, so that calls with the same weights share their compiled programs."""
    weights = read_weights(path)
    if (spec := _specs.get(weights.system)) is None:
        raise JaxcamError(
            f"{path} has weights of the unknown system {weights.system!r:.80}; "
            "name its definition with --system (system=) package.module:SPEC"
        )
    config = parse_config(spec.import_model_config_type(), weights.model, "model.")
    network = spec.import_model_builder()(config)
    # Tracing a network takes seconds, and the tests check the shipped weights.
    if path.parent != WEIGHTS_DIRECTORY.resolve():
        check_variables(weights.variables, network.init_variables, path)
    # The executor caches a device copy only of read-only arrays.
    for array in jax.tree.leaves(weights.variables):
        array.flags.writeable = False
    return Model(weights.system, config, network.apply, weights.variables)
