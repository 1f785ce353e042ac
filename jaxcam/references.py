"""Imports an object of the user's code, given as "package.module:name"."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from jaxcam.errors import JaxcamError


def import_reference(reference: str) -> object:
    """Runs the module's code, so `reference` must come from the user, never from a data file."""
    if not (match := re.fullmatch(r"((?!\d)\w+)((?:\.(?!\d)\w+)*):(?!\d)\w+", reference)):
        raise JaxcamError(f"expected a reference like package.module:NAME, got {reference!r}")
    package, module_name = match[1], match[1] + match[2]
    if package not in sys.modules and find_spec(package) is None:
        # A console script's path lacks the working directory. Last, it shadows no package.
        sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        module = pkgutil.resolve_name(f"{module_name}:")
    except ModuleNotFoundError as error:
        raise JaxcamError(f"cannot import {reference}: {error}") from error
    name = reference.partition(":")[2]
    if not hasattr(module, name):
        raise JaxcamError(f"cannot import {reference}: {module_name} has no attribute {name}")
    return getattr(module, name)


def import_function(reference: str) -> Callable[..., Any]:
    if not callable(function := import_reference(reference)):
        raise JaxcamError(f"{reference} must be a function, got {type(function).__name__}")
    return function
