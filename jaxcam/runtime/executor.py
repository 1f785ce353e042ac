"""Runs the systems' device steps: batched across frames and clips, and sharded over devices.

A step is a pure function `step(params, *item, **static)`. An item is a tuple of array trees whose
leaves all have a leading batch axis, usually of length 1. The step receives several items
concatenated on that axis, must treat its rows independently, and returns a tree with the same axis.
Host arrays may be read after they are submitted, so the caller must not modify them.

Streams consist of entries, `(context, arrays)`. The context is any host value, such as timestamps,
and passes through unchanged. So does an entry whose arrays are None.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import numpy as np

from jaxcam.runtime.batch_queue import BatchQueue
from jaxcam.runtime.cancellation import check_cancelled
from jaxcam.runtime.devices import Device, get_default_devices
from jaxcam.runtime.programs import Program, Tree, copy_to_device, get_signature, replicate_tree
from jaxcam.runtime.trace_cache import get_tracing_settings

# Pixels in a device's batch. A CPU's stays in cache; an accelerator's is 16 frames of 1080p.
_CPU_PIXEL_BUDGET = 2**19
_ACCELERATOR_PIXEL_BUDGET = 2**25
# Every item adds program parameters, and with them compile time and dispatch time.
_MAX_BATCH_SIZE = 32
_BATCHES_IN_FLIGHT = 2
_MAX_CACHED_PARAMS = 16

_active_executor: ContextVar["Executor | None"] = ContextVar("executor", default=None)
_programs: dict[Hashable, Program] = {}
_program_locks: dict[Hashable, Lock] = {}


class _DeviceParams(NamedTuple):
    tree: Tree
    signature: Hashable
    source_leaves: list[Any]
    """Referenced so that their ids, which are the cache key, stay unique."""


class Executor:
    """Owns the batching on `devices`. Threads that share it share their batches.

    `counts` holds the number of "dispatches" and of blocking "host_reads" so far.
    """

    def __init__(self, devices: Sequence[Device], pixel_budget: int | None = None) -> None:
        self.devices = tuple(devices)
        is_cpu = self.devices[0].platform == "cpu"
        default_budget = _CPU_PIXEL_BUDGET if is_cpu else _ACCELERATOR_PIXEL_BUDGET
        self.pixel_budget = pixel_budget or default_budget
        self.counts: Counter[str] = Counter()
        self._steps: WeakValueDictionary[Hashable, BatchedStep] = WeakValueDictionary()
        self._params: OrderedDict[Hashable, _DeviceParams] = OrderedDict()
        self._lock = Lock()

    def compute_batch_size(self, pixel_count: int, limit: int = _MAX_BATCH_SIZE) -> int:
        """Returns the largest power of two up to `limit` whose items fit the pixel budget.

        A step that is costly for its size passes a multiple of its true `pixel_count`.
        """
        return 1 << (max(min(self.pixel_budget // pixel_count, limit), 1).bit_length() - 1)

    def bind_step(
        self,
        function: Callable[..., Any],
        params: Tree = None,
        *,
        batch_size: int = 1,
        max_item_count: int | None = None,
        **static: Hashable,
    ) -> "BatchedStep":
        """Returns the step for `batch_size` items a device. Equal calls share one step.

        `params` holds weights only; anything that differs between clips belongs in the items.
        `max_item_count`, the most items that will ever be pending, shrinks the batch to fit.
        """
        devices = self.devices[:max_item_count]
        if max_item_count:
            batch_size = min(batch_size, 1 << ((max_item_count - 1) // len(devices)).bit_length())
        with self._lock:
            device_params = self._upload_params(params, devices)
            key = function, tuple(static.items()), batch_size, devices
            step = BatchedStep(self, device_params, *key)
            return self._steps.setdefault((key, id(device_params)), step)

    def upload_arrays(self, tree: Tree) -> Tree:
        """Starts copying arrays that several items will refer to."""
        return copy_to_device(tree, self.devices[0])

    def read_arrays(self, tree: Tree) -> Tree:
        """Waits for `tree`, and returns it as read-only NumPy arrays."""
        self.increment_count("host_reads")
        return jax.device_get(tree)

    def increment_count(self, name: str) -> None:
        with self._lock:
            self.counts[name] += 1

    def _upload_params(self, params: Tree, devices: tuple[Device, ...]) -> _DeviceParams:
        leaves, structure = jax.tree.flatten(params)
        key = structure, tuple(map(id, leaves)), devices
        if key in self._params:
            self._params.move_to_end(key)
            return self._params[key]
        uploaded = _DeviceParams(replicate_tree(params, devices), get_signature(params), leaves)
        # A writable array may have changed by the next call.
        if not any(isinstance(leaf, np.ndarray) and leaf.flags.writeable for leaf in leaves):
            self._params[key] = uploaded
            if len(self._params) > _MAX_CACHED_PARAMS:
                self._params.popitem(last=False)
        return uploaded


class BatchedStep:
    """A step with its weights on the devices. Items of equal shapes and dtypes share a queue.

    Results are device arrays that may still be computing. `capacity` is the items in a batch.
    """

    def __init__(
        self,
        executor: Executor,
        params: _DeviceParams,
        function: Callable[..., Any],
        static: tuple[tuple[str, Hashable], ...],
        batch_size: int,
        devices: tuple[Device, ...],
    ) -> None:
        self.capacity = batch_size * len(devices)
        self._executor, self._params = executor, params
        self._key = function, static, batch_size, devices
        self._queues: dict[Program, BatchQueue] = {}

    def precompile(self, *item: Tree) -> Tree:
        """Starts compiling in the background, and returns the shapes of one item's result.

        Leaves of `item` may be `ShapeDtypeStruct`s, so that a pipeline compiles all steps at once.
        """
        return self._get_program(item).result_shapes

    def __call__(self, *item: Tree) -> Tree:
        """Dispatches one item, together with whatever other streams have pending."""
        queue = self._get_queue(item)
        with queue.open_stream():
            return queue.get_result(queue.submit_item(item))

    def map_items[Context](
        self, entries: Iterable[tuple[Context, tuple | None]]
    ) -> Generator[tuple[Context, Tree]]:
        """Replaces each entry's item by its result, in order, reading at most one batch ahead."""
        pending, open_queues = deque(), set()

        def pop_result() -> tuple[Context, Tree]:
            context, queue, future = pending.popleft()
            return context, queue and queue.get_result(future)

        with ExitStack() as cleanup:
            for context, item in entries:
                check_cancelled()
                queue = None if item is None else self._get_queue(item)
                if queue and queue not in open_queues:
                    open_queues.add(queue)
                    cleanup.enter_context(queue.open_stream())
                pending.append((context, queue, queue and queue.submit_item(item)))
                # Entries without an item hold host memory too, so they count towards the limit.
                while len(pending) >= _BATCHES_IN_FLIGHT * self.capacity or (
                    pending and (pending[0][2] is None or pending[0][2].done())
                ):
                    yield pop_result()
            while pending:
                yield pop_result()

    def scan_items[Context](
        self, state: Tree, entries: Iterable[tuple[Context, tuple]]
    ) -> Generator[tuple[Context, Tree]]:
        """Like `map_items`, for `step(params, state, *item)` that returns `(state, result)`.

        The state stays on the device. A stream has one item in a batch, so only clips batch.
        """
        with ExitStack() as cleanup:
            queue = None
            for context, item in entries:
                check_cancelled()
                if queue is None:
                    queue = self._get_queue((state, *item))
                    cleanup.enter_context(queue.open_stream())
                state, result = queue.get_result(queue.submit_item((state, *item)))
                yield context, result

    def read_results[Context](
        self, entries: Iterable[tuple[Context, Tree]], depth: int | None = None
    ) -> Generator[tuple[Context, Tree]]:
        """Starts copying each entry's arrays to the host, and reads them `depth` entries later.

        The default is two batches. Arrays that should stay on the device belong in the context.
        """
        pending, depth = deque(), depth or _BATCHES_IN_FLIGHT * self.capacity

        def pop_result() -> tuple[Context, Tree]:
            context, arrays = pending.popleft()
            return context, None if arrays is None else self._executor.read_arrays(arrays)

        for context, arrays in entries:
            pending.append((context, jax.copy_to_host_async(arrays)))
            if len(pending) > depth:
                yield pop_result()
        while pending:
            yield pop_result()

    def _get_program(self, item: tuple) -> Program:
        key = self._key, self._params.signature, get_signature(item), get_tracing_settings()
        if key not in _programs:
            with _program_locks.setdefault(key, Lock()):
                if key not in _programs:
                    function, static, batch_size, devices = self._key
                    arguments = dict(static), self._params.tree, item, batch_size, devices
                    _programs[key] = Program(function, *arguments)
        return _programs[key]

    def _get_queue(self, item: tuple) -> BatchQueue:
        program = self._get_program(item)
        if program not in self._queues:
            dispatch = partial(_dispatch_batch, self._executor, program, self._params.tree)
            self._queues.setdefault(program, BatchQueue(dispatch, self.capacity))
        return self._queues[program]


def get_executor(*arrays: object) -> Executor:
    """Returns the process's executor for the devices that hold `arrays`, or the default ones."""
    if executor := _active_executor.get():
        return executor
    for array in arrays:
        if isinstance(array, jax.Array):
            return _get_shared_executor(tuple(sorted(array.devices(), key=lambda d: d.id)))
    return _get_shared_executor(get_default_devices())


@contextmanager
def use_executor(executor: Executor) -> Generator[Executor]:
    """Makes `get_executor` return `executor` in this context, and in threads bound to it."""
    token = _active_executor.set(executor)
    try:
        yield executor
    finally:
        _active_executor.reset(token)


def _dispatch_batch(
    executor: Executor, program: Program, params: Tree, items: Sequence[tuple]
) -> list[Tree]:
    executor.increment_count("dispatches")
    return program(params, items)


_get_shared_executor = cache(Executor)
