from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from threading import Barrier

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcam.runtime import batch_queue
from jaxcam.runtime.array_calls import apply_step
from jaxcam.runtime.executor import Executor, get_executor, use_executor

pytestmark = pytest.mark.unoptimized

GAIN = jnp.float32(3)


def scale_rows(gain, rows, *, offset=0):
    return {"scaled": gain * rows + offset, "sum": rows.sum(axis=1)}


def accumulate_rows(_, total, rows):
    return total + rows, total + rows


def make_entries(values):
    return ((value, (np.full((1, 2), value, np.float32),)) for value in values)


def run_stream(step, values):
    results = step.read_results(step.map_items(make_entries(values)))
    return [(value, result["scaled"].tolist()) for value, result in results]


@pytest.mark.parametrize(("device_count", "batch_size"), [(1, 1), (1, 4), (4, 1), (4, 2)])
def test_results_are_ordered_and_independent_of_batching(device_count, batch_size):
    executor = Executor(jax.devices()[:device_count])
    step = executor.bind_step(scale_rows, GAIN, batch_size=batch_size, offset=1)
    assert run_stream(step, range(19)) == [(i, [[3 * i + 1] * 2]) for i in range(19)]
    assert executor.counts["dispatches"] == -(-19 // (device_count * batch_size))


def test_chained_steps_use_every_device_without_host_reads():
    executor = Executor(jax.devices())
    step = executor.bind_step(scale_rows, GAIN, batch_size=2)
    first = step.map_items(make_entries(range(8)))
    with jax.transfer_guard_device_to_host("disallow"):
        # Reversed, so that every item has to move to another device.
        items = [(value, (result["scaled"],)) for value, result in first][::-1]
        results = [result["scaled"] for _, result in step.map_items(items)]
    assert {result.device for result in results} == set(jax.devices())
    assert [result[0, 0] for result in results] == [9 * i for i in reversed(range(8))]
    assert executor.counts == {"dispatches": 2}


def test_concurrent_streams_share_a_batch(monkeypatch):
    monkeypatch.setattr(batch_queue, "_MAX_DELAY_S", 60)
    executor, barrier = Executor(jax.devices()[:1]), Barrier(4)

    def generate_values(start):
        yield start
        barrier.wait(60)
        yield start + 1

    def run_clip(start):
        step = executor.bind_step(scale_rows, GAIN, batch_size=8)
        return run_stream(step, generate_values(start))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_clip, range(0, 40, 10)))
    assert results == [[(i, [[3 * i] * 2]) for i in (j, j + 1)] for j in range(0, 40, 10)]
    assert executor.counts["dispatches"] == 1


def test_scan_keeps_a_separate_state_for_each_stream():
    step = Executor(jax.devices()[:2]).bind_step(accumulate_rows, batch_size=2)

    def run_clip(factor):
        state = np.zeros((1, 2), np.float32)
        totals = step.scan_items(state, make_entries(factor * np.arange(20)))
        return [total[0, 0] for _, total in step.read_results(totals)]

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            list(pool.map(run_clip, (1, 2, 3))), np.outer((1, 2, 3), np.arange(20).cumsum())
        )


def test_entries_without_items_keep_their_order_and_lookahead_is_bounded():
    step, indices = Executor(jax.devices()[:1]).bind_step(scale_rows, GAIN, batch_size=4), count()
    entries = ((i, item if i == 1 else None) for i, item in make_entries(indices))
    results = list(islice(step.read_results(step.map_items(entries)), 3))
    assert [(i, result is None) for i, result in results] == [(0, True), (1, False), (2, True)]
    assert next(indices) <= 3 + 4 * step.capacity


def test_dispatch_error_reaches_every_stream_of_the_batch():
    def raise_error(_):
        raise MemoryError

    queue = batch_queue.BatchQueue(raise_error, capacity=2)
    first = queue.submit_item(0)
    with pytest.raises(MemoryError):
        queue.submit_item(1)
    with pytest.raises(MemoryError):
        queue.get_result(first)


def test_precompile_returns_item_shapes_without_dispatching():
    executor = Executor(jax.devices())
    step = executor.bind_step(scale_rows, GAIN, batch_size=2)
    shapes = step.precompile(jax.ShapeDtypeStruct((1, 2), np.float32))
    assert (shapes["scaled"].shape, shapes["sum"].shape) == ((1, 2), (1,))
    assert not executor.counts


def test_writable_params_are_read_again_on_each_call():
    gain, rows = np.array(1, np.float32), np.ones((1, 2), np.float32)
    for value in (2, 5):
        gain[...] = value
        assert apply_step(scale_rows, gain, rows, pixels_per_row=1)["scaled"][0, 0] == value


@pytest.mark.parametrize("device_count", [1, 4])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_apply_step_chunks_arrays_and_keeps_their_type(device_count, convert):
    rows = convert(np.arange(22, dtype=np.float32).reshape(11, 2))
    with use_executor(Executor(jax.devices()[:device_count], pixel_budget=4)) as executor:
        result = apply_step(scale_rows, GAIN, rows, pixels_per_row=2)["scaled"]
    assert type(result) is type(rows)
    np.testing.assert_array_equal(result, 3 * rows)
    assert executor.counts["dispatches"] == -(-6 // device_count)
    assert executor.counts["host_reads"] == (6 if convert is np.asarray else 0)


def test_apply_step_follows_the_callers_device_and_transformations():
    def compute_total(rows):
        return apply_step(scale_rows, GAIN, rows, pixels_per_row=1)["scaled"].sum()

    rows = jax.device_put(np.ones((1, 2), np.float32), jax.devices()[2])
    assert apply_step(scale_rows, GAIN, rows, pixels_per_row=1)["sum"].device == jax.devices()[2]
    assert jax.jit(jax.grad(compute_total))(rows).tolist() == [[3, 3]]


def test_default_executor_uses_all_devices_unless_one_is_selected():
    with jax.default_device(None):
        assert get_executor().devices == tuple(jax.devices())
    with jax.default_device(jax.devices()[1]):
        assert get_executor().devices == (jax.devices()[1],)
