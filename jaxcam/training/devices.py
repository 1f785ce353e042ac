"""Data parallelism over all devices of all processes. This is the only module that uses `pmap`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

AXIS_NAME = "devices"

PyTree = Any


def is_distributed() -> bool:
    return jax.process_count() > 1


def is_leader() -> bool:
    """Returns whether this is process 0, which writes the workdir's metrics and weights."""
    return jax.process_index() == 0


def broadcast_from_leader(value: bool) -> bool:
    """Returns process 0's `value` in every process. All processes must call it."""
    return bool(multihost_utils.broadcast_one_to_all(np.int32(value)))


def map_over_devices(
    function: Callable[..., Any], *, donate_first_argument: bool = False
) -> Callable[..., Any]:
    """Compiles `function` for arguments and results with a leading axis over the local devices."""
    return jax.pmap(function, AXIS_NAME, donate_argnums=(0,) if donate_first_argument else ())


put_shards = map_over_devices(lambda tree: tree)
"""Transfers each slice along a pytree's leading axis to its device."""


def replicate_tree(tree: PyTree, device_count: int | None = None) -> PyTree:
    """Copies `tree` to the first `device_count` local devices, by default all."""
    count = device_count or jax.local_device_count()
    return put_shards(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def fetch_replica(tree: PyTree) -> PyTree:
    """Returns a host copy of the first replica, which stays valid after `tree` is donated."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def select_local_shards(indices: np.ndarray) -> np.ndarray:
    """Splits the last axis over all devices, and stacks the local shards on a new first axis."""
    shards = indices.reshape(*indices.shape[:-1], jax.device_count(), -1)
    return np.moveaxis(shards, -2, 0)[np.asarray(_get_local_ranks())]


def _get_local_ranks() -> list[int]:
    # Processes may have different numbers of devices.
    ordered = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return [rank for rank, device in enumerate(ordered) if device in jax.local_devices()]
