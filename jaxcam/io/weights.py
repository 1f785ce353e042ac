"""Weights as safetensors, with the system name and the model's config in the metadata."""

import json
import operator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import check_file

FORMAT_VERSION = 1
# One key, because safetensors writes several in a random order and the bytes would vary.
_METADATA_KEY = "jaxcam"


class Weights(NamedTuple):
    system: str
    model: dict[str, Any]
    """The model's config."""
    variables: dict[str, Any]


def encode_weights(weights: Weights) -> bytes:
    """Returns the content of a safetensors file. Equal weights give equal bytes."""
    header = {"format_version": FORMAT_VERSION, "system": weights.system, "model": weights.model}
    # safetensors writes the buffer as it is, assuming C order.
    flat = flatten_dict(weights.variables, sep="/")
    arrays = {name: np.asarray(array, order="C") for name, array in flat.items()}
    return safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(header, sort_keys=True)})


def read_weights(path: Path) -> Weights:
    """Reads a file that `encode_weights` produced. Raises JaxcamError for any other."""
    check_file(path, limits.WEIGHTS)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            version = operator.index(header["format_version"])
            if version == FORMAT_VERSION:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return Weights(str(header["system"]), header["model"], unflatten_dict(arrays, "/"))
    except (safetensors.SafetensorError, OSError) as error:
        raise JaxcamError(f"{path} is not a whole safetensors file: {str(error)!r:.200}") from error
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise JaxcamError(f"{path} holds weights that jaxcam did not write") from error
    raise JaxcamError(f"{path} has format version {version}; upgrade jaxcam to read it")
