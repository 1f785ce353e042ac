"""Validation scores by step, so that the same variables are never evaluated twice."""

import hashlib
import json
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxcam.training import devices
from jaxcam.training.config import Config
from jaxcam.training.evaluation import Results, build_evaluation
from jaxcam.training.task import Task, Variables

Scores = dict[str, float]

_HASHED_EXAMPLE_COUNT = 4
# Fixed by checkpoint format 1.
_FINGERPRINT_KEY = "yardstick"


class ValidationCache:
    """Evaluates variables on the validation set of `task`, which was built from `task_table`."""

    def __init__(self, task: Task, config: Config, task_table: dict[str, Any]) -> None:
        self._task, self._evaluate = task, build_evaluation(task, config)
        self._settings = task_table, config.dtype, task.validation_size
        self._scores_by_step: dict[int, Scores] = {}

    def __contains__(self, step: int) -> bool:
        return step in self._scores_by_step

    def compute_scores(self, step: int, replicated_variables: Variables) -> tuple[Scores, Results]:
        """Evaluates the variables, and caches their scores under `step`."""
        results = self._evaluate(replicated_variables)
        self._scores_by_step[step] = self._task.summarize_results(results)
        return self._scores_by_step[step], results

    def get_scores(self, step: int, variables: Variables) -> Scores:
        """Returns the scores of `step`, and evaluates its `variables` only on a cache miss."""
        if step not in self:
            self.compute_scores(step, devices.replicate_tree(variables))
        return self._scores_by_step[step]

    def serialize_scores(self, steps: set[int]) -> str:
        """Returns the cached scores of `steps` as JSON, or "" if there are none."""
        scores = [(step, self._scores_by_step[step]) for step in steps if step in self]
        return json.dumps({_FINGERPRINT_KEY: self._fingerprint, "scores": scores}) if scores else ""

    def restore_scores(self, serialized: str) -> None:
        """Adds the output of `serialize_scores`, unless the validation set has changed since."""
        if not serialized:
            return
        record = json.loads(serialized)
        # Processes with different caches would deadlock in different collectives.
        if devices.broadcast_from_leader(record[_FINGERPRINT_KEY] == self._fingerprint):
            self._scores_by_step |= dict(record["scores"])

    @cached_property
    def _fingerprint(self) -> str:
        """Includes some examples, because a data directory can change under the same settings."""
        digest = hashlib.sha256(json.dumps(self._settings, sort_keys=True).encode())
        example_indices = np.arange(min(self._task.validation_size, _HASHED_EXAMPLE_COUNT))
        for array in jax.tree.leaves(self._task.load_batch(example_indices, True)):
            digest.update(array.tobytes())
        return digest.hexdigest()


def format_scores(scores: Scores) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
