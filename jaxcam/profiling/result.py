"""The measurements of one compiled function."""

from dataclasses import asdict, dataclass, field
from typing import Any

from jaxcam.profiling.formatting import (
    format_flops,
    format_quantity,
    format_report,
    format_settings,
)
from jaxcam.profiling.launches import COLLECTIVE_PREFIXES
from jaxcam.profiling.operations import Operation
from jaxcam.profiling.timing import Timing

_PRINTED_OPERATION_COUNT, _SAVED_OPERATION_COUNT = 5, 20
_SAVED_PROPERTIES = (
    "flops",
    "matrix_flops",
    "items_per_s",
    "bound",
    "roofline_share",
    "collective_share",
)


@dataclass(frozen=True)
class Profile:
    """Counts and rates cover all of the devices that the function runs on."""

    name: str
    device: str
    platform: str
    """Such as cpu, cuda or tpu."""
    devices: int
    sharded: bool
    """Whether its results have a `NamedSharding`, even over one device."""
    compile_s: float
    """Includes tracing and lowering."""
    time: Timing
    items: int
    unit: str
    flops_by_dtype: dict[str, int]
    matrix_flops_by_dtype: dict[str, int]
    """The part in matmuls and convolutions."""
    convolution_flops: int
    uncounted: list[str]
    """Primitives of unknown cost, which make the FLOPs a lower bound."""
    bytes: int
    """Arguments plus results: the minimum memory traffic of a call."""
    peak_bytes: int
    """On each device: arguments, results and scratch memory."""
    copy_bytes_per_s: float
    matmul_flops_per_s: dict[str, float]
    operations: list[Operation] = field(repr=False)
    hlo: str = field(repr=False)
    settings: dict[str, Any] = field(default_factory=dict)
    analytic_flops: int | None = None
    """The textbook count of `matrix_flops`, where there is one."""

    @property
    def flops(self) -> int:
        return sum(self.flops_by_dtype.values())

    @property
    def matrix_flops(self) -> int:
        return sum(self.matrix_flops_by_dtype.values())

    @property
    def items_per_s(self) -> float:
        return self.items / self.time.median_s

    @property
    def floors_s(self) -> dict[str, float]:
        """Lower bounds on the time, from the memory traffic and from the FLOPs."""
        rates = self.matmul_flops_per_s
        compute = sum(count / rates[dtype] for dtype, count in self.flops_by_dtype.items())
        return {"memory": self.bytes / self.copy_bytes_per_s, "compute": compute}

    @property
    def bound(self) -> str:
        return max(self.floors_s, key=self.floors_s.__getitem__)

    @property
    def roofline_share(self) -> float:
        """The larger of `floors_s`, as a fraction of the measured time."""
        return self.floors_s[self.bound] / self.time.median_s

    @property
    def collective_share(self) -> float:
        """The fraction of the operations' time that is spent in collectives, including waits."""
        return sum(
            self._compute_time_fraction(operation)
            for operation in self.operations
            if operation.opcode.startswith(COLLECTIVE_PREFIXES)
        )

    def _compute_time_fraction(self, operation: Operation) -> float:
        return operation.seconds / (sum(other.seconds for other in self.operations) or 1)

    def as_dict(self) -> dict[str, Any]:
        """Returns JSON values, without the HLO and with only the slowest operations."""
        record = asdict(self)
        del record["hlo"], record["operations"][_SAVED_OPERATION_COUNT:]
        return record | {name: getattr(self, name) for name in _SAVED_PROPERTIES}

    def __str__(self) -> str:
        median, low, high = (
            format_quantity(seconds, "s")
            for seconds in (self.time.median_s, self.time.low_s, self.time.high_s)
        )
        flops = format_flops(self.flops, self.uncounted)
        if self.analytic_flops:
            ratio = self.matrix_flops / self.analytic_flops
            flops += f" (matrix products: {ratio:.2f} of the analytic count)"
        traffic, peak = format_quantity(self.bytes, "B"), format_quantity(self.peak_bytes, "B")
        rates = [format_quantity(self.copy_bytes_per_s, "B/s copy")] + [
            format_quantity(rate, f"FLOP/s {dtype} matmul")
            for dtype, rate in self.matmul_flops_per_s.items()
        ]
        roofline = f"{self.roofline_share:.1%} of the {self.bound} limit ({', '.join(rates)})"
        rows = [
            ("compile", format_quantity(self.compile_s, "s")),
            ("time", f"{median} (80% of {self.time.calls} calls from {low} to {high})"),
            ("rate", format_quantity(self.items_per_s, f"{self.unit}/s", " ")),
            ("work", flops),
            ("memory", f"{traffic} in and out, {peak} peak"),
            ("roofline", roofline),
        ]
        if self.sharded:
            rows.append(("sharding", f"{self.collective_share:.1%} of the time in collectives"))
        for operation in self.operations[:_PRINTED_OPERATION_COUNT]:
            fraction = self._compute_time_fraction(operation)
            rows.append((f"{fraction:8.1%}", f"{operation.module}: {operation.name}"))
        title = f"{format_settings(self.settings, self.name)} on {self.devices} x {self.device}"
        return format_report(title, rows)


def get_peak_bytes(memory: Any) -> int:  # noqa: ANN401
    """Sums one device's arguments, results and scratch memory in `Compiled.memory_analysis()`."""
    buffer_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return buffer_bytes + memory.temp_size_in_bytes - memory.alias_size_in_bytes
