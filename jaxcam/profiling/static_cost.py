"""A function's cost on a GPU, counted in its compiled program. Nothing is run or timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxcam.errors import JaxcamError
from jaxcam.profiling.flops import Flops, count_flops
from jaxcam.profiling.formatting import (
    format_flops,
    format_quantity,
    format_report,
    format_settings,
)
from jaxcam.profiling.launches import LaunchCounts, count_launches
from jaxcam.profiling.result import get_peak_bytes
from jaxcam.profiling.targets import Target

# An assumption: the order of magnitude of a short kernel's latency.
_LAUNCH_S = 2e-6
# JAX's default XLA_PYTHON_CLIENT_MEM_FRACTION.
_USABLE_MEMORY_FRACTION = 0.75
_PRINTED_MODULE_COUNT, _SAVED_MODULE_COUNT = 5, 20
_DISCLAIMER = "These are compiler counts per device. Nothing was run; no floor is a measurement."
COMPARED_COUNTS = "launch_count", "traffic_bytes", "peak_bytes"


@dataclass(frozen=True)
class StaticCost:
    """The cost of one call. FLOPs cover all devices; the other counts are per device."""

    name: str
    target: Target
    devices: int
    counts: LaunchCounts = field(repr=False)
    flop_counts: Flops = field(repr=False)
    peak_bytes: int
    hlo: str = field(repr=False)
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def launch_count(self) -> int:
        return self.counts.launches_by_module.total()

    @property
    def traffic_bytes(self) -> int:
        return self.counts.traffic_by_module.total()

    @property
    def collective_bytes(self) -> int:
        return self.counts.bytes_by_collective.total()

    @property
    def flops(self) -> int:
        return self.flop_counts.by_dtype.total()

    @property
    def fits(self) -> bool:
        """Whether the peak is within the memory that JAX allocates by default."""
        return self.peak_bytes <= _USABLE_MEMORY_FRACTION * self.target.memory_bytes

    @property
    def floors_s(self) -> dict[str, float]:
        """The time that each count implies at the target's nominal rates."""
        target, matrix = self.target, self.flop_counts.matrix
        matrix_s = (matrix.total() + matrix["float32"]) / target.matrix_flops_per_s
        vector_s = self.flop_counts.other.total() / target.vector_flops_per_s
        # An all-reduce is a reduce-scatter and an all-gather. Neither sends a device's own shard.
        sent_bytes = self.collective_bytes + self.counts.bytes_by_collective["all-reduce"]
        return {
            "launches": self.launch_count * _LAUNCH_S,
            "memory": self.traffic_bytes / target.memory_bytes_per_s,
            "compute": (matrix_s + vector_s) / self.devices,
            "collectives": sent_bytes * (1 - 1 / self.devices) / target.link_bytes_per_s,
        }

    @property
    def bound(self) -> str:
        return max(self.floors_s, key=self.floors_s.__getitem__)

    def as_dict(self) -> dict[str, Any]:
        """Returns JSON values, without the HLO and with only the most expensive modules."""
        names = (
            "name",
            "settings",
            "devices",
            *COMPARED_COUNTS,
            "fits",
            "flops",
            "floors_s",
            "bound",
        )
        return {name: getattr(self, name) for name in names} | {
            "device": self.target.device,
            "matrix_flops_by_dtype": dict(self.flop_counts.matrix),
            "uncounted": sorted(self.flop_counts.uncounted),
            "control_flow": dict(self.counts.control_flow),
            "collectives": {
                opcode: {"launch_count": count, "bytes": self.counts.bytes_by_collective[opcode]}
                for opcode, count in self.counts.launches_by_collective.items()
            },
            "modules": self._sort_modules()[:_SAVED_MODULE_COUNT],
        }

    def _sort_modules(self) -> list[dict[str, Any]]:
        """Sorts by launches if those bound the program, and otherwise by traffic."""
        launches, traffic = self.counts.launches_by_module, self.counts.traffic_by_module
        return [
            {"module": name, "launch_count": launches[name], "traffic_bytes": traffic[name]}
            for name, _ in (launches if self.bound == "launches" else traffic).most_common()
        ]

    def __str__(self) -> str:
        floors = {name: f"floor {format_quantity(x, 's')}" for name, x in self.floors_s.items()}
        floors[self.bound] += ", the largest"
        traffic, peak, capacity = (
            format_quantity(count, "B")
            for count in (self.traffic_bytes, self.peak_bytes, self.target.memory_bytes)
        )
        flops = format_flops(self.flops, self.flop_counts.uncounted)
        fits = "fits" if self.fits else "DOES NOT FIT"
        rows = [
            ("launches", f"{self.launch_count:,} ({floors['launches']})"),
            ("traffic", f"{traffic} ({floors['memory']})"),
            ("work", f"{flops} over all devices ({floors['compute']})"),
            ("memory", f"{peak} peak: {fits} in {_USABLE_MEMORY_FRACTION:.0%} of {capacity}"),
        ]
        if self.devices > 1:
            sizes = self.counts.bytes_by_collective
            collectives = ", ".join(
                f"{count} {opcode} of {format_quantity(sizes[opcode], 'B')} in total"
                for opcode, count in self.counts.launches_by_collective.items()
            )
            rows.append(
                ("sharding", f"{collectives or 'no collectives'} ({floors['collectives']})")
            )
        if sync_count := self.counts.control_flow.total():
            rows.append(("host", f"waits for {sync_count} conditionals or loops of unknown length"))
        for row in self._sort_modules()[:_PRINTED_MODULE_COUNT]:
            traffic, module = format_quantity(row["traffic_bytes"], "B"), row["module"]
            description = f"in {row['launch_count']:,} launches  {module or '(no module)'}"
            rows.append((f"{traffic:>8}", description))
        title = f"{format_settings(self.settings, self.name)} for {self.devices} x "
        return format_report(f"{title}{self.target.device}\n  {_DISCLAIMER}", rows)


def compute_static_cost(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    target: Target,
    mesh: jax.sharding.Mesh,
    replicated: Sequence[int] = (),
) -> StaticCost:
    """Compiles `function` for `target`. Arguments are pytrees of arrays or `ShapeDtypeStruct`s.

    Each is sharded over `mesh` along its first axis, except those at the positions `replicated`.
    """

    def describe_leaf(leaf: Any, position: int) -> jax.ShapeDtypeStruct:  # noqa: ANN401
        aval = jax.eval_shape(lambda x: x, leaf)
        is_sharded = aval.ndim > 0 and position not in replicated
        if is_sharded and aval.shape[0] % mesh.size:
            raise JaxcamError(
                f"argument {position} has a batch of {aval.shape[0]}, "
                f"which is not a multiple of {mesh.size} devices"
            )
        sharding = jax.NamedSharding(mesh, jax.P(*mesh.axis_names) if is_sharded else jax.P())
        return aval.update(sharding=sharding)

    shapes = [
        jax.tree.map(lambda leaf, position=position: describe_leaf(leaf, position), argument)
        for position, argument in enumerate(arguments)
    ]
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    traced = jitted.trace(*shapes)
    compiled = traced.lower().compile()
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    return StaticCost(
        name=getattr(function, "__name__", type(function).__name__),
        target=target,
        devices=mesh.size,
        counts=count_launches(hlo),
        flop_counts=count_flops(traced.jaxpr.jaxpr, "cuda"),
        peak_bytes=get_peak_bytes(memory),
        hlo=hlo,
    )
