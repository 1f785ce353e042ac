"""The path of a workdir, and the `run.json` file that identifies its run."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import replace_file
from jaxcam.io.weights import Weights, encode_weights
from jaxcam.registry import Model
from jaxcam.training.config import Config

FORMAT_VERSION = 1
"""Of `run.json` and the checkpoints."""
# A run cannot resume after any of these has changed.
_IDENTITY_KEYS = ("system", "model", "seed", "init")
_log = logging.getLogger(__name__)


def resolve_workdir(path_or_url: str | Path) -> epath.Path:
    """Returns an absolute path, as Orbax requires. A URL may name a bucket."""
    is_url = "://" in str(path_or_url)
    return epath.Path(path_or_url if is_url else Path(path_or_url).expanduser().resolve())


def record_run(
    workdir: epath.Path, config: Config, model_config: object, init: Model | None
) -> None:
    """Writes the settings to `run.json`, unless `workdir` has results of a different run."""
    path = workdir / "run.json"
    model_table = asdict(model_config)  # pyrefly: ignore
    settings = asdict(config) | {"model": model_table, "init": _hash_init(init, model_table)}
    record = json.dumps({"format_version": FORMAT_VERSION} | settings, indent=2)
    if not path.exists():
        for name in ("checkpoints", "metrics.jsonl", "weights.safetensors"):
            if (workdir / name).exists():
                raise JaxcamError(f"{workdir} has {name} but no run.json; use a new --workdir")
    elif (step := _find_latest_step(workdir)) or (workdir / "weights.safetensors").exists():
        try:
            previous_record = json.loads(path.read_bytes())
        except ValueError as error:
            raise JaxcamError(f"{path} is not valid JSON: {error}") from error
        # The digest covers the `model` table, which may have gained keys since it was recorded.
        init_digest = _hash_init(init, previous_record.get("model", model_table))
        _check_same_run(workdir, previous_record, json.loads(record) | {"init": init_digest})
        if step > config.steps:
            raise JaxcamError(f"{workdir} is at step {step}, past steps = {config.steps}")
    replace_file(path, record.encode())


def _hash_init(init: Model | None, model_table: dict[str, Any]) -> str:
    """Identifies the initial weights. It is empty without them."""
    if init is None:
        return ""
    content = encode_weights(Weights(init.system, model_table, init.params))
    return hashlib.sha256(content).hexdigest()[:16]


def _find_latest_step(workdir: epath.Path) -> int:
    directory = workdir / "checkpoints"
    paths = directory.iterdir() if directory.exists() else ()
    return max((int(path.name) for path in paths if path.name.isdecimal()), default=0)


def _check_same_run(workdir: epath.Path, previous: dict[str, Any], current: dict[str, Any]) -> None:
    """Rejects changes to `_IDENTITY_KEYS`, and logs the other changes."""
    if (version := previous.get("format_version")) != FORMAT_VERSION:
        raise JaxcamError(f"{workdir} has format version {version}; upgrade jaxcam to resume it")
    old, new = (flatten_dict(record, sep=".") for record in (previous, current))
    changes = {
        key: f"{key} was {old[key]!r} and is now {new[key]!r}"
        for key in old
        if new.get(key, old[key]) != old[key]
    }
    if conflicts := [text for key, text in changes.items() if key.split(".")[0] in _IDENTITY_KEYS]:
        raise JaxcamError(
            f"{workdir} holds another run: {'; '.join(conflicts)}. Use a new --workdir"
        )
    for text in changes.values():
        _log.info("%s", text)
