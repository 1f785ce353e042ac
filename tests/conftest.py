"""Process-wide settings. They are environment variables, so workers and subprocesses inherit them.

JAX reads them on import, so no `conftest.py` may import JAX at module level.
"""

import gc
import os
from tempfile import TemporaryDirectory

import pytest

pytest.register_assert_rewrite("tests.gradients")


def pytest_configure(config):
    os.environ.update(
        JAX_NUM_CPU_DEVICES="4",
        # Inference would shard over all four, which costs time on shared cores.
        JAX_DEFAULT_DEVICE="cpu",
        JAX_NUMPY_RANK_PROMOTION="raise",
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        # Each worker has one core, on which idle threads of these pools would spin.
        OPENBLAS_NUM_THREADS="1",
        OPENCV_FOR_THREADS_NUM="1",
    )
    # Tracing allocates many long-lived objects, which the collector would scan repeatedly.
    gc.set_threshold(200_000)
    if not hasattr(config, "workerinput"):
        cache_directory = TemporaryDirectory(prefix="jaxcam-test-cache-")
        config.add_cleanup(cache_directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory.name


def pytest_runtest_setup(item):
    """Applies the `unoptimized` marker, before any fixture of `item` compiles a program."""
    import jax

    unoptimized = item.get_closest_marker("unoptimized") is not None
    jax.config.update("jax_disable_most_optimizations", unoptimized)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(unoptimized))


@pytest.fixture(scope="session")
def shaky():
    """Three seconds of a hand-held pan at 30 fps, RGB."""
    import numpy as np

    from jaxcam.synthetic.handheld import HandheldScene

    frames = HandheldScene(seed=1, width=320, height=180).render(np.arange(90) / 30)
    frames.flags.writeable = False
    return frames
