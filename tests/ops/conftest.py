from contextlib import ExitStack

import pytest


@pytest.fixture
def select_platform():
    """Makes kernels trace the given platform's implementation until the test ends."""
    from jaxcam.ops.platforms import specialize_tracing

    def set_platform(platform):
        # Unspecialized tracing covers the CPU as a caller's own jit does.
        if platform != "cpu":
            stack.enter_context(specialize_tracing(platform))

    with ExitStack() as stack:
        yield set_platform
