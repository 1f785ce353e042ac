"""Kernel launches, memory traffic and collectives of one call, counted in scheduled HLO."""

import re
from collections import Counter
from dataclasses import dataclass, field

from jaxcam.profiling.hlo import HloModule, Instruction, parse_hlo

COLLECTIVE_PREFIXES = "all-", "collective-", "reduce-scatter", "ragged-all-to-all"
_FREE_OPCODES = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "opt-barrier", "partition-id", "replica-id"),
}
_CALL_ATTRIBUTES = {
    "while": ("body",),
    "call": ("to_apply",),
    "async-start": ("calls",),
    "conditional": ("branch_computations", "true_computation", "false_computation"),
}


@dataclass
class LaunchCounts:
    """Per device. Traffic is each kernel's operands plus its results, as if nothing were cached."""

    launches_by_module: Counter[str] = field(default_factory=Counter)
    traffic_by_module: Counter[str] = field(default_factory=Counter)
    launches_by_collective: Counter[str] = field(default_factory=Counter)
    bytes_by_collective: Counter[str] = field(default_factory=Counter)
    """For each collective, the larger of its operands and its results."""
    control_flow: Counter[str] = field(default_factory=Counter)
    """Conditionals, and loops of unknown trip count. Each makes the host wait for the device."""

    def add_counts(self, other: "LaunchCounts", repeat_count: int) -> None:
        for name, counter in vars(other).items():
            getattr(self, name).update({key: repeat_count * n for key, n in counter.items()})


def count_launches(hlo: str) -> LaunchCounts:
    """A conditional counts as its most expensive branch, and an unbounded loop as one iteration."""
    module = parse_hlo(hlo)
    return _count_computation(module, module.entry)


def _count_computation(module: HloModule, name: str) -> LaunchCounts:
    counts, instructions = LaunchCounts(), module.computations[name]
    sizes = {instruction.name: instruction.result_bytes for instruction in instructions}
    for instruction in instructions:
        opcode = instruction.opcode.removesuffix("-start")
        if instruction.opcode in _CALL_ATTRIBUTES:
            _count_call(counts, module, instruction)
        elif opcode not in _FREE_OPCODES and not opcode.endswith("-done"):
            operand_bytes = sum(sizes[operand] for operand in set(instruction.operands))
            # The result of some asynchronous starts is a tuple that repeats their operands.
            consumers = (i for i in instructions if i.operands == [instruction.name])
            is_start = opcode != instruction.opcode
            result_bytes = (next(consumers, instruction) if is_start else instruction).result_bytes
            counts.launches_by_module[instruction.module] += 1
            counts.traffic_by_module[instruction.module] += operand_bytes + result_bytes
            if opcode.startswith(COLLECTIVE_PREFIXES):
                counts.launches_by_collective[opcode] += 1
                counts.bytes_by_collective[opcode] += max(operand_bytes, result_bytes)
    return counts


def _count_call(counts: LaunchCounts, module: HloModule, instruction: Instruction) -> None:
    names = instruction.get_computations(*_CALL_ATTRIBUTES[instruction.opcode])
    branches = [_count_computation(module, name) for name in names]
    trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
    if instruction.opcode in ("while", "conditional") and not trip_count:
        counts.control_flow[instruction.opcode] += 1
    largest_branch = max(branches, key=lambda branch: branch.traffic_by_module.total())
    counts.add_counts(largest_branch, int(trip_count[1]) if trip_count else 1)
