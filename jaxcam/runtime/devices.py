"""The cores, devices and cluster that are available to this process."""

import os
from typing import Any

from jaxcam.errors import JaxcamError

Device = Any

_LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]:")


def get_core_count() -> int:
    """Counts only the cores that a scheduler's affinity mask allows."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_default_devices() -> tuple[Device, ...]:
    """Returns the device that `jax.default_device` selects, or else all local devices."""
    import jax

    selected = jax.config.jax_default_device  # pyrefly: ignore
    if selected is None:
        return tuple(jax.local_devices())
    return (jax.local_devices(backend=selected)[0] if isinstance(selected, str) else selected,)


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """With an address, nothing is detected. Without one, JAX asks Slurm or the TPU's metadata."""
    import jax

    if coordinator is None:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise JaxcamError(
                f"--distributed found no cluster ({error}); run under srun, mpirun or on a TPU "
                "slice, or give --coordinator, --processes and --process-id"
            ) from error
        return
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface.
        coordinator_bind_address=coordinator
        if coordinator.startswith(_LOOPBACK_PREFIXES)
        else None,
    )
