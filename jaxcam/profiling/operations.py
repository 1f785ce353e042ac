"""The time of each operation of a compiled program, from a trace."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax

from jaxcam.profiling.hlo import parse_hlo

_TRACED_CALL_COUNT = 3
# Their time is that of the operations inside them.
_CONTROL_FLOW_OPCODES = {"while", "call", "conditional"}


@dataclass(frozen=True)
class Operation:
    name: str
    """As in the optimized HLO."""
    opcode: str
    module: str
    """The Flax modules, jitted functions and named scopes around it, outermost first."""
    seconds: float
    """In one call of the program, summed over devices."""


class Event(NamedTuple):
    operation: str
    device: str
    start_s: float
    seconds: float


def trace_operations(call: Callable[[], object], hlo: str, directory: Path) -> list[Operation]:
    """Returns the operations of `hlo` in `call`, slowest first. The trace stays in `directory`."""

    def run_calls() -> None:
        for _ in range(_TRACED_CALL_COUNT):
            jax.block_until_ready(call())

    seconds: dict[str, float] = defaultdict(float)
    for event in trace_events(run_calls, directory, perfetto=True):
        seconds[event.operation] += event.seconds / _TRACED_CALL_COUNT
    descriptions = {
        instruction.name: (instruction.opcode, instruction.module)
        for instructions in parse_hlo(hlo).computations.values()
        for instruction in instructions
    }
    operations = [
        Operation(name, *descriptions.get(name, ("", "")), seconds[name])
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)
    ]
    return [operation for operation in operations if operation.opcode not in _CONTROL_FLOW_OPCODES]


def trace_events(call: Callable[[], object], directory: Path, *, perfetto: bool) -> list[Event]:
    """Returns each execution of a compiled operation during `call`."""
    existing_files = set(directory.rglob("*.xplane.pb"))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(directory, create_perfetto_trace=perfetto, profiler_options=options):
        call()
    newest = max(set(directory.rglob("*.xplane.pb")) - existing_files or existing_files)
    planes = list(jax.profiler.ProfileData.from_file(str(newest)).planes)
    # With an accelerator, the host's events time only the launches.
    planes = [plane for plane in planes if plane.name.startswith("/device:")] or planes
    with warnings.catch_warnings():
        # As an error, this warning from reading `stats` would abort the interpreter.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        return [
            Event(name, plane.name, event.start_ns / 1e9, event.duration_ns / 1e9)
            for plane in planes
            for line in plane.lines
            for event in line.events
            if (name := dict(event.stats).get("hlo_op"))
        ]
