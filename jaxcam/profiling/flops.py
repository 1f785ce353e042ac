"""Floating-point operations, counted from a traced program.

XLA's own cost analysis counts a loop's body once, whatever its trip count.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

_ONE_PER_OUTPUT = {
    *("add", "add_any", "sub", "mul", "div", "rem", "max", "min", "square", "pow", "integer_pow"),
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc"),
    *("erf_inv", "sin", "cos", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "atan2"),
    *("cumsum", "cumprod", "cummax", "cummin"),
}
_ONE_PER_INPUT = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin"}
_WINDOWED = {"reduce_window_sum", "reduce_window_max", "reduce_window_min"}
_UNCOUNTED_PRIMITIVES = {
    *("while", "fft", "cholesky", "lu", "qr", "geqrf", "svd", "eig", "eigh", "triangular_solve"),
    *("pallas_call", "ffi_call", "pure_callback", "ragged_dot_general"),
}


@dataclass
class Flops:
    """A multiply-add is two; any other arithmetic, even a tanh, is one."""

    matrix: Counter[str] = field(default_factory=Counter)
    """In matmuls and convolutions, by the dtype of their inputs."""
    other: Counter[str] = field(default_factory=Counter)
    convolution: int = 0
    """The part of `matrix` that is in convolutions."""
    uncounted: set[str] = field(default_factory=set)
    """Primitives that make these lower bounds. A `while` counts as one iteration."""

    @property
    def by_dtype(self) -> Counter[str]:
        return self.matrix + self.other

    def add_counts(self, addend: "Flops", repeat_count: int) -> None:
        for total, counts in ((self.matrix, addend.matrix), (self.other, addend.other)):
            total.update({dtype: repeat_count * count for dtype, count in counts.items()})
        self.convolution += repeat_count * addend.convolution
        self.uncounted |= addend.uncounted


def count_flops(jaxpr: Jaxpr, platform: str) -> Flops:
    """Counts the branches that run on `platform` ("cpu", "cuda", "tpu"), over all devices."""
    flops = Flops()
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        if name in _UNCOUNTED_PRIMITIVES:
            flops.uncounted.add(name)
        nested = [count_flops(subjaxpr, platform) for subjaxpr in jaxprs_in_params(options)]
        if name == "cond":
            flops.add_counts(_select_branch(nested, options.get("branches_platforms"), platform), 1)
        elif nested and not name.startswith("scatter"):
            for part in nested:
                flops.add_counts(part, _count_repetitions(equation))
        elif count := _count_primitive_flops(equation):
            dtype = equation.invars[0].aval.dtype  # pyrefly: ignore[missing-attribute]
            is_matrix = name in ("dot_general", "conv_general_dilated")
            if jnp.issubdtype(dtype, jnp.floating):
                (flops.matrix if is_matrix else flops.other)[dtype.name] += count
                flops.convolution += count * (name == "conv_general_dilated")
    return flops


def _select_branch(branches: list[Flops], platforms: tuple | None, platform: str) -> Flops:
    if platforms is None:
        return max(branches, key=lambda branch: branch.by_dtype.total())
    pairs = zip(branches, platforms, strict=True)
    return next(branch for branch, names in pairs if names is None or platform in names)


def _count_repetitions(equation: JaxprEqn) -> int:
    if equation.primitive.name == "shard_map":
        return equation.params["mesh"].size
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def _count_primitive_flops(equation: JaxprEqn) -> int:
    name, options = equation.primitive.name, equation.params
    inputs, outputs = (
        [getattr(variable.aval, "shape", ()) for variable in variables]
        for variables in (equation.invars, equation.outvars)
    )
    if name == "dot_general":
        (contracted, _), _ = options["dimension_numbers"]
        return 2 * math.prod(outputs[0]) * math.prod(inputs[0][axis] for axis in contracted)
    if name == "conv_general_dilated":
        taps = math.prod(inputs[1]) // inputs[1][options["dimension_numbers"].rhs_spec[0]]
        # The gradient of a strided convolution dilates its input; the inserted zeros are skipped.
        return 2 * math.prod(outputs[0]) * taps // math.prod(options["lhs_dilation"])
    if name in _WINDOWED:
        return math.prod(outputs[0]) * math.prod(options["window_dimensions"])
    if name == "scatter-add":
        return math.prod(inputs[2])
    if name in _ONE_PER_INPUT:
        return math.prod(inputs[0])
    return math.prod(outputs[0]) if name in _ONE_PER_OUTPUT else 0
