import threading
from itertools import count

import pytest

from jaxcam.runtime.prefetch import prefetch_in_thread


def test_producer_runs_a_bounded_distance_ahead_and_is_closed():
    produced, third_produced, closed = [], threading.Event(), []

    def generate_items():
        try:
            for item in count():
                produced.append(item)
                if item == 2:
                    third_produced.set()
                yield item
        finally:
            closed.append(True)

    with prefetch_in_thread(generate_items(), depth=2) as items:
        assert next(items) == 0
        assert third_produced.wait(30)
    assert (produced, closed) == ([0, 1, 2], [True])


def test_producer_exception_is_raised_in_the_consumer():
    with pytest.raises(ZeroDivisionError), prefetch_in_thread(1 / n for n in (2, 1, 0)) as items:
        list(items)
