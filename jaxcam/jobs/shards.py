"""Selects the jobs of a run that belong to this process."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jaxcam.jobs.job import Job


class Shard(NamedTuple):
    """Every `total`th job from index `number`, which spreads out adjacent jobs of similar size."""

    number: int = 0
    total: int = 1

    def select_jobs(self, jobs: Sequence[Job]) -> Sequence[Job]:
        return jobs[self.number :: self.total]

    def split_shard(self, inner: "Shard") -> "Shard":
        """Returns shard `inner` of this shard's jobs."""
        return Shard(self.number + self.total * inner.number, self.total * inner.total)


def get_cluster_shard(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> Shard:
    """Joins the cluster only if this process's index and devices have to be detected.

    Jobs are independent, so the process leaves again at once. Otherwise one process that crashed
    or finished early would terminate all others.
    """
    import jax

    from jaxcam.runtime.devices import join_cluster

    if processes is not None and process_id is not None:
        # After joining, only process 0 would write to the compilation cache.
        if device_ids := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            jax.config.update("jax_cuda_visible_devices", device_ids)
            jax.config.update("jax_rocm_visible_devices", device_ids)
        return Shard(process_id, processes)

    # The preemption service would intercept SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    join_cluster(coordinator, processes, process_id)
    shard = Shard(jax.process_index(), jax.process_count())
    jax.distributed.shutdown()
    return shard
