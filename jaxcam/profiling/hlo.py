"""Parses the text of an optimized HLO module."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%?(?P<name>[\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%?(?P<name>[\w.\-]+) = (?P<shape>.*?)\s(?P<opcode>[a-z][a-z\-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_ARRAY_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_REFERENCE = re.compile(r"%([\w.\-]+)")
_CONTROL_FLOW_SCOPE = re.compile(
    r"while|body|cond|platform|_fun|shard_map|branch_\w+|closed_call|checkpoint|rematted_computation|"
)


class Instruction(NamedTuple):
    name: str
    opcode: str
    result_bytes: int
    operands: list[str]
    attributes: str
    module: str
    """The Flax modules, jitted functions and named scopes around it, outermost first."""

    def get_computations(self, *keys: str) -> list[str]:
        """Returns the computations named by the attributes `keys`, such as a loop's "body"."""
        pattern = rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|%[\w.\-]+)"
        return _REFERENCE.findall(" ".join(re.findall(pattern, self.attributes)))


class HloModule(NamedTuple):
    computations: dict[str, list[Instruction]]
    entry: str


def parse_hlo(text: str) -> HloModule:
    """A fusion without metadata takes the module of its last instruction that has any."""
    computations: dict[str, list[Instruction]] = {}
    instructions: list[Instruction] = []
    entry = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            instructions = computations[header["name"]] = []
            entry = header["name"] if header["entry"] else entry
        elif match := _INSTRUCTION.match(line):
            op_name = re.search(r'op_name="([^";]*)', match["attributes"])
            instruction = Instruction(
                match["name"],
                match["opcode"],
                _count_bytes(match["shape"]),
                _REFERENCE.findall(match["operands"]),
                match["attributes"],
                _format_module(op_name[1]) if op_name else "",
            )
            for called in () if op_name else instruction.get_computations("calls"):
                modules = [part.module for part in computations.get(called, ()) if part.module]
                instruction = instruction._replace(module=modules[-1] if modules else "")
            instructions.append(instruction)
    return HloModule(computations, entry)


def _count_bytes(shape: str) -> int:
    """Sizes an array shape such as "bf16[8,128]{1,0}", or of a tuple of them."""
    return sum(
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bit_count or 8) // 8
        for bit_count, sizes in _ARRAY_SHAPE.findall(shape)
    )


def _format_module(op_name: str) -> str:
    """Converts "jit(step)/transpose(jvp(Net))/Conv_0/dot" to "step/Net/Conv_0 (backward)"."""
    scopes = [re.sub(r"\w+\(|\)", "", scope) for scope in op_name.split("/")[:-1]]
    named = [scope for scope in scopes if not _CONTROL_FLOW_SCOPE.fullmatch(scope)]
    return "/".join(dict.fromkeys(named)) + (" (backward)" if "transpose(" in op_name else "")
