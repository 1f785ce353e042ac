"""Asynchronous Orbax checkpoints. They hold one replica, so any number of devices can resume."""

import hashlib
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxcam.errors import JaxcamError
from jaxcam.training.optimizer import get_adam_state, restore_optimizer_state
from jaxcam.training.step import TrainState
from jaxcam.training.task import Variables

_log = logging.getLogger(__name__)


class BestVariables(NamedTuple):
    """The variables with the lowest validation loss so far."""

    variables: Variables
    loss: float
    step: int


class Checkpoint(NamedTuple):
    state: TrainState
    best: BestVariables


class CheckpointStore:
    """The `checkpoints` directory of `workdir`, which retains the latest `keep_count` steps."""

    def __init__(self, workdir: epath.Path, keep_count: int) -> None:
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep_count),
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(workdir / "checkpoints", options=options)
        self._corrupt_steps: list[int] = []

    @property
    def latest_step(self) -> int:
        """Of the checkpoints that are not known to be corrupt, or 0 if there is none."""
        return max(set(self._manager.all_steps()) - set(self._corrupt_steps), default=0)

    def restore_latest(self, template: Checkpoint) -> tuple[Checkpoint, str]:
        """Returns the latest intact checkpoint and its metadata. It has `template`'s structure."""
        while True:
            step = self.latest_step
            try:
                return self._restore_step(step, template)
            # Orbax and TensorStore raise several types for corrupt data, including `Exception`.
            except Exception as error:
                cause = str(error).partition("\n")[0][:200]
                message = f"cannot read {self._manager.directory / str(step)} ({cause})"
                self._corrupt_steps.append(step)
                if not self.latest_step:
                    raise JaxcamError(f"{message}, and there is no earlier checkpoint") from error
                _log.warning("%s; falling back to step %d", message, self.latest_step)

    def start_save(self, checkpoint: Checkpoint, metadata: str) -> None:
        while self._corrupt_steps:
            self._manager.delete(self._corrupt_steps.pop())
        tree = _to_stored_tree(checkpoint)
        self._manager.save(
            int(checkpoint.state.step),
            args=ocp.args.StandardSave(tree),
            force=True,
            custom_metadata={"note": metadata, "sha256": _compute_checksum(tree, metadata)},
        )

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()

    def _restore_step(self, step: int, template: Checkpoint) -> tuple[Checkpoint, str]:
        arguments = ocp.args.StandardRestore(_to_stored_tree(template))
        tree: Any = self._manager.restore(step, args=arguments)
        custom_metadata: Any = self._manager.metadata(step).custom_metadata or {}
        metadata = custom_metadata.get("note", "")
        # The checksum is optional in format 1.
        if custom_metadata.get("sha256") not in (None, _compute_checksum(tree, metadata)):
            raise ValueError("its checksum does not match")
        return _from_stored_tree(tree), metadata


def _compute_checksum(tree: dict[str, Any], metadata: str) -> str:
    digest = hashlib.sha256(metadata.encode())
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _to_stored_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    """Converts to format 1, which does not depend on the structure of the Optax chain."""
    state, best = checkpoint
    return {
        "state": {
            "step": state.step,
            "variables": state.variables,
            "moments": get_adam_state(state.optimizer_state),
            "average": state.averaged_params,
            "diverged_at": state.diverged_at,
        },
        "best": {
            "variables": best.variables,
            "loss": np.array(best.loss),
            "step": np.array(best.step),
        },
    }


def _from_stored_tree(tree: dict[str, Any]) -> Checkpoint:
    state, best = tree["state"], tree["best"]
    return Checkpoint(
        TrainState(
            step=state["step"],
            variables=state["variables"],
            optimizer_state=restore_optimizer_state(state["moments"]),
            averaged_params=state["average"],
            diverged_at=state["diverged_at"],
        ),
        BestVariables(best["variables"], float(best["loss"]), int(best["step"])),
    )
