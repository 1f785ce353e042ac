"""A user's Linen module as a model: its fields are the `[model]` table of a config."""

import dataclasses
import inspect
from typing import Any, ClassVar, get_type_hints

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcam.errors import JaxcamError

# Linen sets the first two, and the run's config sets the others.
_RESERVED_FIELDS = "parent", "name", "dtype", "remat"


@dataclasses.dataclass(frozen=True)
class UserModelConfig:
    """The base of the dataclasses that `derive_config_type` returns."""

    module_type: ClassVar[type[nn.Module]]

    def __post_init__(self) -> None:
        # A `Sequence` field is parsed as a list, but compiled programs are keyed by the config.
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _freeze_lists(getattr(self, field.name)))

    def create_module(self, dtype: Any, *, remat: bool) -> nn.Module:  # noqa: ANN401
        """Passes `dtype` and `remat` only if the module has such fields."""
        values = dataclasses.asdict(self) | {"dtype": jnp.dtype(dtype), "remat": remat}
        names = (field.name for field in dataclasses.fields(self.module_type))
        return self.module_type(**{name: values[name] for name in names if name in values})


def derive_config_type[Base: UserModelConfig](
    module_type: type[nn.Module], base: type[Base], **class_variables: object
) -> type[Base]:
    """Returns a subclass of `base` with each field of `module_type` that TOML can represent.

    Other fields, such as an activation function, keep their defaults.
    """
    if not (inspect.isclass(module_type) and issubclass(module_type, nn.Module)):
        raise JaxcamError(f"expected a subclass of flax.linen.Module, got {module_type!r:.80}")
    annotations = get_type_hints(module_type)
    fields = [
        (field.name, annotations[field.name], dataclasses.field(default=field.default))
        for field in dataclasses.fields(module_type)
        if field.name not in _RESERVED_FIELDS and _is_configurable(field)
    ]
    return dataclasses.make_dataclass(  # pyrefly: ignore
        f"{module_type.__name__}Config",
        fields,
        bases=(base,),
        namespace={"module_type": module_type, **class_variables},
        frozen=True,
        kw_only=True,
        module=module_type.__module__,
    )


def _freeze_lists(value: object) -> object:
    return tuple(map(_freeze_lists, value)) if isinstance(value, list | tuple) else value


def _is_configurable(field: dataclasses.Field) -> bool:
    if field.default is dataclasses.MISSING:
        return field.default_factory is dataclasses.MISSING
    return all(isinstance(leaf, int | float | str) for leaf in jax.tree.leaves(field.default))


@dataclasses.dataclass(frozen=True)
class UserNetwork:
    """A `registry.Network` that adds no scope, so parameter paths are those of `module`."""

    module: nn.Module
    sample_inputs: tuple

    def init_variables(self, key: jax.Array) -> dict[str, Any]:
        variables = self.module.init(key, *self.sample_inputs, **self.get_mode_options(train=False))
        return dict(variables)

    def apply(self, variables: dict[str, Any], *inputs: Any, **options: Any) -> Any:  # noqa: ANN401
        """`module.apply`, with `train=False` by default if the module has that parameter."""
        if "method" not in options:
            options = self.get_mode_options(train=False) | options
        return self.module.apply(variables, *inputs, **options)

    def get_mode_options(self, *, train: bool) -> dict[str, Any]:
        has_mode = "train" in inspect.signature(self.module.__call__).parameters
        return {"train": train} if has_mode else {}
