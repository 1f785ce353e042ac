"""Compiles a step for a fixed number of items on each of a set of devices.

Every item has its own device buffers, and the program concatenates them. So the host never stacks
frames, and an item that one step produced enters the next step without a further dispatch.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcam.ops.compilation import get_step_options, jit_stage
from jaxcam.ops.platforms import get_platform_name, specialize_tracing
from jaxcam.runtime.devices import Device
from jaxcam.runtime.trace_cache import load_or_trace

Tree = Any

_BATCH_AXIS = "batch"
_compiler_pool = ThreadPoolExecutor(thread_name_prefix="compiler")


def get_signature(tree: Tree) -> Hashable:
    """Returns the structure, shapes and dtypes of `tree`, which select a program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves)


def copy_to_device(tree: Tree, device: Device) -> Tree:
    """Starts copying the leaves that are elsewhere. Host arrays arrive uncommitted."""

    def copy_leaf(leaf: Any) -> jax.Array:  # noqa: ANN401
        if not isinstance(leaf, jax.Array):
            return jax.device_put(leaf)
        return leaf if leaf.devices() == {device} else jax.device_put(leaf, device)

    with jax.default_device(device):
        return jax.tree.map(copy_leaf, tree)


def replicate_tree(tree: Tree, devices: Sequence[Device]) -> Tree:
    if len(devices) == 1:
        return copy_to_device(tree, devices[0])
    return jax.device_put(tree, NamedSharding(Mesh(devices, _BATCH_AXIS), PartitionSpec()))


class Program:
    """`function(params, *item, **static)` for `batch_size` items on each of `devices`.

    The constructor traces, and leaves the compiler running in a thread.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: dict[str, Any],
        params: Tree,
        item: tuple,
        batch_size: int,
        devices: Sequence[Device],
    ) -> None:
        self._batch_size, self._devices = batch_size, devices
        mesh = Mesh(devices, _BATCH_AXIS)
        self._sharding = NamedSharding(mesh, PartitionSpec(_BATCH_AXIS))
        params = _to_abstract(params)
        platform = get_platform_name(devices[0])
        with jax.default_device(devices[0]), specialize_tracing(platform):
            arguments = params, *_to_abstract(item, batch_size)
            step = load_or_trace(function, arguments, static, devices[0])

            def run_batch(params: Tree, items: list[tuple]) -> list[Tree]:
                return _split_rows(step(params, *_concatenate_rows(items)), batch_size)

            # Profiles and cache entries are named after the function.
            run_batch.__name__ = function.__name__
            program, slot = run_batch, _to_abstract(item, len(devices))
            if len(devices) > 1:
                specs = PartitionSpec(), self._sharding.spec
                program = jax.shard_map(
                    run_batch, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False
                )
                params, slot = (
                    jax.tree.map(lambda x, s=spec: x.update(sharding=NamedSharding(mesh, s)), tree)
                    for tree, spec in zip((params, slot), specs, strict=True)
                )
            lowered = jit_stage(program).lower(params, [slot] * batch_size)  # pyrefly: ignore
        self.result_shapes = _to_abstract(lowered.out_info[0], 1 / len(devices))
        self._compiled = _compiler_pool.submit(lowered.compile, get_step_options(platform))

    def __call__(self, params: Tree, items: Sequence[tuple]) -> list[Tree]:
        """Dispatches one batch, padded with its last item, and returns each item's result."""
        size, devices = self._batch_size, self._devices
        if len(devices) == 1 and len(items) == size and _is_local(items, devices[0]):
            # The program uploads host arrays itself, several times as fast as `device_put`.
            with jax.transfer_guard_host_to_device("allow"):
                return self._compiled.result()(params, list(items))
        rows = []
        for index, device in enumerate(devices):
            # Consecutive items share a device, since they often share frames.
            row = copy_to_device(
                list(items[index * size : (index + 1) * size] or items[-1:]), device
            )
            rows.append(row + row[-1:] * (size - len(row)))
        if len(devices) == 1:
            return self._compiled.result()(params, rows[0])[: len(items)]
        slots = self._compiled.result()(params, jax.tree.map(self._assemble_shards, *rows))
        return [_get_shard(slots[index % size], index // size) for index in range(len(items))]

    def _assemble_shards(self, *shards: jax.Array) -> jax.Array:
        shape = len(shards) * len(shards[0]), *shards[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self._sharding, list(shards))


def _is_local(tree: Tree, device: Device) -> bool:
    """Whether every leaf is on the host or on `device`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return all(array.devices() == {device} for array in arrays)


def _get_shard(tree: Tree, index: int) -> Tree:
    return jax.tree.map(lambda array: array.addressable_data(index), tree)


def _to_abstract(tree: Tree, row_factor: float | None = None) -> Tree:
    """Returns `ShapeDtypeStruct`s, with the leading axis multiplied by `row_factor` if given."""

    def convert_leaf(leaf: Any) -> jax.ShapeDtypeStruct:  # noqa: ANN401
        shape = leaf.shape
        if row_factor is not None:
            shape = round(shape[0] * row_factor), *shape[1:]
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(convert_leaf, tree)


def _concatenate_rows(items: list[tuple]) -> tuple:
    if len(items) == 1:
        return items[0]
    # Fused into a gather, the concatenation would become a branch for every item at every tap.
    return jax.lax.optimization_barrier(jax.tree.map(lambda *x: jnp.concatenate(x), *items))


def _split_rows(batch: Tree, count: int) -> list[Tree]:
    if count == 1:
        return [batch]
    leaves, structure = jax.tree.flatten(jax.lax.optimization_barrier(batch))
    parts = [jnp.split(leaf, count) for leaf in leaves]
    return [structure.unflatten(item_leaves) for item_leaves in zip(*parts, strict=True)]
