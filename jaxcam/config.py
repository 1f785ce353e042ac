"""Converts TOML or JSON tables to frozen dataclasses, with msgspec checking types and bounds."""

import dataclasses
import math
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from jaxcam.errors import JaxcamError

NETWORK_DTYPES = "float32", "bfloat16"


def check_network_dtype(dtype: str) -> None:
    if dtype not in NETWORK_DTYPES:
        raise JaxcamError(f"dtype must be 'float32' or 'bfloat16', got {dtype!r}")


def make_bounded_field(default: float, low: float, high: float | None = None) -> Any:  # noqa: ANN401
    """Returns a dataclass field that `parse_config` restricts to `low <= value <= high`."""
    return dataclasses.field(default=default, metadata={"bounds": msgspec.Meta(ge=low, le=high)})


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Returns the end of an error message: the closest of the `known` names, or all of them."""
    known = list(known)
    closest = get_close_matches(name, known, n=1)
    return f"did you mean {closest[0]}?" if closest else f"expected one of {', '.join(known)}"


def parse_config[ConfigT](config_type: type[ConfigT], table: object, prefix: str = "") -> ConfigT:
    """Converts `table` to the dataclass `config_type`, or raises an error that names the key.

    `prefix` is the key path of `table` in its file, such as "optimizer.". Fields are converted
    individually, because msgspec ignores unknown keys and field metadata in dataclasses.
    """
    fields = {field.name: field for field in dataclasses.fields(config_type)}  # pyrefly: ignore
    annotations, values = get_type_hints(config_type), {}
    for name, value in _convert_value(table, dict[str, Any], prefix.rstrip(".")).items():
        if name not in fields:
            suggestion = suggest_name(prefix + name, (prefix + known for known in fields))
            raise JaxcamError(f"unknown key {prefix}{name}; {suggestion}")
        bounds = fields[name].metadata.get("bounds", msgspec.Meta())
        values[name] = _parse_field(value, annotations[name], bounds, prefix + name)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise JaxcamError(f"missing key {prefix}{name}, which has no default")
    return config_type(**values)


def _parse_field(value: object, annotation: Any, bounds: msgspec.Meta, key: str) -> object:  # noqa: ANN401
    origin, arguments = get_origin(annotation), get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        return parse_config(annotation, value, f"{key}.")  # pyrefly: ignore
    if origin is tuple and dataclasses.is_dataclass(arguments[0]):
        tables = enumerate(_convert_value(value, list, key))
        return tuple(
            _parse_field(table, arguments[0], bounds, f"{key}[{i}]") for i, table in tables
        )
    if origin is Literal and value not in arguments:
        suggestion = suggest_name(str(value), map(str, arguments))
        raise JaxcamError(f"invalid {key} = {value!r}; {suggestion}")
    converted = _convert_value(value, Annotated[annotation, bounds], key)
    _check_finite(converted, key)
    return converted


def _convert_value(value: object, annotation: Any, key: str) -> Any:  # noqa: ANN401
    try:
        # Lax mode accepts counts such as 1e5, which TOML parses as floats.
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`object`", "`table`")
        raise JaxcamError(f"invalid {key} = {value!r}; {reason[0].lower()}{reason[1:]}") from error


def _check_finite(value: object, key: str) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _check_finite(item, f"{key}.{name}")
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            _check_finite(item, f"{key}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise JaxcamError(f"invalid {key} = {value}; expected a finite number")
