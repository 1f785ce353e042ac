"""GPUs that XLA can compile for without one being present."""

from dataclasses import dataclass, replace

import jax
from jax.experimental import topologies

from jaxcam.config import suggest_name
from jaxcam.errors import JaxcamError


@dataclass(frozen=True)
class Target:
    """Nominal figures of one SXM GPU. Matrix rates are for dense operands."""

    device: str
    compute_capability: int
    core_count: int
    fpus_per_core: int
    clock_ghz: float
    memory_bytes: int
    memory_bytes_per_s: int
    l2_cache_bytes: int
    shared_memory_bytes: int
    """Per core."""
    matrix_flops_per_s: float
    """In 16-bit dtypes. Float32 operands are rounded to TF32, which has half of this rate."""
    link_bytes_per_s: float
    """NVLink, in one direction."""

    @property
    def vector_flops_per_s(self) -> float:
        return 2 * self.core_count * self.fpus_per_core * self.clock_ghz * 1e9


_H100 = Target(
    device="NVIDIA H100 80GB HBM3",
    compute_capability=9,
    core_count=132,
    fpus_per_core=128,
    clock_ghz=1.98,
    memory_bytes=84_942_979_072,
    memory_bytes_per_s=3_352_320_000_000,
    l2_cache_bytes=50 * 2**20,
    shared_memory_bytes=228 * 2**10,
    matrix_flops_per_s=989e12,
    link_bytes_per_s=450e9,
)
TARGETS = {
    "a100": Target(
        device="NVIDIA A100-SXM4-80GB",
        compute_capability=8,
        core_count=108,
        fpus_per_core=64,
        clock_ghz=1.41,
        memory_bytes=85_100_068_864,
        memory_bytes_per_s=2_039_040_000_000,
        l2_cache_bytes=40 * 2**20,
        shared_memory_bytes=164 * 2**10,
        matrix_flops_per_s=312e12,
        link_bytes_per_s=300e9,
    ),
    "h100": _H100,
    "h200": replace(
        _H100,
        device="NVIDIA H200 141GB HBM3e",
        memory_bytes=151_397_597_184,
        memory_bytes_per_s=4_800_000_000_000,
    ),
}


def get_target(name: str) -> Target:
    """Returns the entry of `TARGETS` for `name`, ignoring case."""
    if name.lower() not in TARGETS:
        raise JaxcamError(f"unknown target {name!r}; {suggest_name(name, TARGETS)}")
    return TARGETS[name.lower()]


def create_mesh(target: Target, count: int, axis_name: str = "batch") -> jax.sharding.Mesh:
    """Returns a 1D mesh of `count` devices, which programs can be compiled for but not run on."""
    if count < 1:
        raise JaxcamError(f"devices must be at least 1, got {count}")
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_format_target_config(target), topology=f"1x1x{count}"
        )
    except NotImplementedError as error:
        raise JaxcamError(
            f'compiling for an {target.device} needs JAX\'s CUDA plugin: pip install "jax[cuda13]" '
            "(Linux only). Without a driver, also set JAX_PLATFORMS=cpu before importing JAX"
        ) from error
    return jax.sharding.Mesh(topology.devices, axis_name)


def _format_target_config(target: Target) -> str:
    """Returns XLA's GpuTargetConfigProto, in protobuf text format."""
    # Hopper's tensor core instructions need the architecture-specific sm_90a.
    extension = "ACCELERATED_FEATURES" if target.compute_capability == 9 else "NONE"
    fields = {
        "name": f'"{target.device}"',
        "cuda_compute_capability": (
            f"{{ major: {target.compute_capability} feature_extension: {extension} }}"
        ),
        "core_count": target.core_count,
        "fpus_per_core": target.fpus_per_core,
        "clock_rate_ghz": target.clock_ghz,
        "device_memory_size": target.memory_bytes,
        "memory_bandwidth": target.memory_bytes_per_s,
        "l2_cache_size": target.l2_cache_bytes,
        "shared_memory_per_core": target.shared_memory_bytes,
        # CUDA reserves 1 KiB per block.
        "shared_memory_per_block_optin": target.shared_memory_bytes - 2**10,
        # Compute capabilities 8.0 and 9.0 share the remaining limits.
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_warp": 32,
        "max_blocks_per_multiprocessor": 32,
        "threads_per_core_limit": 2048,
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(
            ["threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"], 1024
        ),
        **dict.fromkeys(["block_dim_limit_y", "block_dim_limit_z"], 2**16 - 1),
        **dict.fromkeys(["registers_per_core_limit", "registers_per_block_limit"], 2**16),
        # Library versions decide which fusions XLA may emit.
        **dict.fromkeys(["runtime_version", "compile_time_toolkit_version"], '"13.2.0"'),
        "driver_version": '"13.0.0"',
        "dnn_version": '"9.23.0"',
        "cub_version": '"3.1.2"',
    }
    device_info = " ".join(f"{key}: {value}" for key, value in fields.items())
    return (
        f"gpu_device_info {{ {device_info} }} "
        f'platform_name: "CUDA" device_description_str: "{target.device}"'
    )
