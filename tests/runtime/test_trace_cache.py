import jax
import numpy as np
import pytest

from jaxcam.runtime.trace_cache import load_or_trace


@pytest.fixture
def cache_directory(tmp_path):
    """Redirects only the traces. JAX fixes its own cache directory when it first compiles."""
    jax.jit(abs)(-1)
    original = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", original)


def call_cached(function, size, **static):
    shapes = (jax.ShapeDtypeStruct((size,), np.float32),)
    return load_or_trace(function, shapes, static, jax.devices()[0])(np.ones(size, np.float32))


def test_trace_is_reused_only_for_the_same_call_and_only_if_intact(cache_directory):
    traced_factors = []

    def scale_values(values, *, factor):
        traced_factors.append(factor)
        return {"scaled": factor * values}

    def call_scale(factor, size=3):
        return call_cached(scale_values, size, factor=factor)["scaled"].tolist()

    results = [call_scale(2), call_scale(2), call_scale(3), call_scale(3, 1)]
    assert results == [[2] * 3, [2] * 3, [3] * 3, [3]]
    assert traced_factors == [2, 3, 3]
    for path in cache_directory.glob("trace-*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert call_scale(2) == [2] * 3
    assert traced_factors == [2, 3, 3, 2]


def test_trace_targets_the_given_device_on_a_gpu_host(cache_directory, monkeypatch):
    monkeypatch.setattr("jax._src.export._export.default_export_platform", lambda: "cuda")
    assert call_cached(lambda x: 2 * x, 2).tolist() == [2, 2]


def test_unwritable_directory_does_not_change_the_result(cache_directory):
    (cache_directory / "file").touch()
    jax.config.update("jax_compilation_cache_dir", str(cache_directory / "file/directory"))
    assert call_cached(lambda x: 2 * x, 2).tolist() == [2, 2]
