"""Stores traced functions beside JAX's compiled programs, so that later processes skip tracing.

JAX's persistent cache is keyed by the lowered module, so every lookup traces the function first.
For a network with optical flow, that takes several seconds.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

from jaxcam.ops.platforms import get_platform_name
from jaxcam.runtime.devices import Device
from jaxcam.user_networks import UserModelConfig

_DIGEST_BYTES = 32


def get_tracing_settings() -> tuple:
    """Returns the JAX settings that change what a function traces to."""
    return jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision  # pyrefly: ignore


def load_or_trace(
    function: Callable[..., Any], arguments: tuple, static: dict[str, Any], device: Device
) -> Callable[..., Any]:
    """Returns `partial(function, **static)` for `arguments`, a tree of `ShapeDtypeStruct`s.

    The key covers this package's source and the `repr` of `static`, so `function` must belong to
    the package, and that `repr` must be complete. A user's network is traced in every process,
    because its source can change under the same key.
    """
    directory = jax.config.jax_compilation_cache_dir  # pyrefly: ignore
    has_user_code = any(isinstance(value, UserModelConfig) for value in static.values())
    if not directory or "://" in directory or has_user_code:
        return partial(function, **static)
    platform = get_platform_name(device)
    environment = _hash_source(), jax.__version__, platform, get_tracing_settings()
    key = function.__module__, function.__qualname__, arguments, static, environment
    path = Path(directory) / f"trace-{hashlib.sha256(repr(key).encode()).hexdigest()}"
    if not (payload := _read_payload(path)):
        payload = _export_function(partial(function, **static), arguments, platform)
        # An unwritable cache costs time only, and the digest rejects a partly written entry.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(payload).digest() + payload)
    # The directory already holds machine code, so a pickle in it requires no further trust.
    serialized, result_tree = pickle.loads(payload)
    # A new trace is deserialized too, so that JAX's cache sees the same module in every process.
    exported = jax.export.deserialize(serialized)
    return lambda *arguments: result_tree.unflatten(exported.call(*jax.tree.leaves(arguments)))


def _read_payload(path: Path) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes()
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == hashlib.sha256(payload).digest():
            return payload
    return None


def _export_function(function: Callable[..., Any], arguments: tuple, platform: str) -> bytes:
    """Flattens arguments and results, because `jax.export` serializes only registered trees."""
    leaves, argument_tree = jax.tree.flatten(arguments)
    result_trees = []

    def call_flat(*leaves: jax.Array) -> list[jax.Array]:
        results, result_tree = jax.tree.flatten(function(*argument_tree.unflatten(leaves)))
        result_trees.append(result_tree)
        return results

    exported = jax.export.export(jax.jit(call_flat), platforms=[platform])(*leaves)
    return pickle.dumps((exported.serialize(), result_trees[0]))


@cache
def _hash_source() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
