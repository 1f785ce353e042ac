"""Kernels compared with PyTorch, eager and compiled."""

from collections.abc import Iterator
from functools import partial

import jax
import torch

from benchmarks import kernels, peers
from benchmarks.accelerator.case import Case, build_device_case, compute_relative_error


def build_kernel_cases(tiny: bool, *, names: tuple[str, ...]) -> Iterator[Case]:
    """Yields the large input of each kernel in `names`, or with `tiny` the small one."""
    kernels.configure_torch()
    for size, kernel in kernels.build_cases(names.__contains__, sizes=[0 if tiny else 1]):
        case = build_device_case(
            f"{kernel.name}, {size}", kernel.workload, kernels.TOLERANCE, kernel.compared
        )
        result = case.calls["jaxcam"]()
        arrays = jax.tree.leaves((kernel.workload.arguments, result))
        case.moved_bytes = sum(array.nbytes for array in arrays)
        if "PyTorch" in kernel.peers:
            eager = {"PyTorch": kernel.peers["PyTorch"]}
            for name, peer in (eager | kernels.compile_torch_peer(kernel)).items():
                case.calls[name] = peers.as_call(peer)
                case.deferred_checks[name] = partial(_compare_peer, kernel.compared(result), peer)
        torch.cuda.empty_cache()
        yield case


def _compare_peer(actual: object, peer: peers.Peer) -> float:
    return compute_relative_error(
        actual, peer.convert_result(peers.to_numpy(peers.as_call(peer)()))
    )
