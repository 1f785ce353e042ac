import jax
import pytest

from jaxcam.errors import JaxcamError
from jaxcam.jobs.shards import Shard, get_cluster_shard
from jaxcam.runtime.devices import join_cluster


def raise_no_coordinator(*_, **__):
    raise ValueError("coordinator_address should be defined.")


def test_explicit_shard_selects_its_gpus_without_joining(monkeypatch):
    updates = {}
    monkeypatch.setattr(jax.distributed, "initialize", raise_no_coordinator)
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "2,3")
    assert get_cluster_shard("127.0.0.1:1", 4, 1) == Shard(1, 4)
    assert updates["jax_cuda_visible_devices"] == "2,3"


def test_detection_outside_a_cluster_names_the_explicit_options(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", raise_no_coordinator)
    with pytest.raises(JaxcamError, match=r"found no cluster.*--coordinator"):
        join_cluster(None, None, None)
