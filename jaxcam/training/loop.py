"""The training loop."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import replace_file
from jaxcam.io.weights import Weights, encode_weights
from jaxcam.registry import Model, check_variables, load
from jaxcam.training import devices
from jaxcam.training.batches import compute_batch_indices, load_batch, prefetch_batches
from jaxcam.training.checkpoints import BestVariables, Checkpoint, CheckpointStore
from jaxcam.training.config import Config, Stage
from jaxcam.training.interruption import handle_stop_requests
from jaxcam.training.lease import Lease
from jaxcam.training.metric_writer import MetricWriter
from jaxcam.training.optimizer import check_rate_scales
from jaxcam.training.step import build_step, init_train_state, init_variables
from jaxcam.training.step_meter import StepMeter
from jaxcam.training.step_tracer import StepTracer
from jaxcam.training.task import System, Task
from jaxcam.training.validation_cache import Scores, ValidationCache, format_scores
from jaxcam.training.workdir import record_run, resolve_workdir

_log = logging.getLogger(__name__)


class TrainingResult(NamedTuple):
    step: int
    """Less than `Config.steps` if a signal stopped the run. The other fields are then unset."""
    weights: str = ""
    """The path of the exported weights."""
    best_step: int = 0
    """The step that produced the exported weights."""
    before: Scores | None = None
    """Validation scores of the weights given as `init`."""
    after: Scores | None = None
    """Validation scores of the exported weights."""

    def load_model(self) -> Model:
        """Returns the exported weights."""
        if not self.weights:
            raise JaxcamError(f"training stopped at step {self.step}; resume it to get weights")
        return load(self.weights)


def run_training(
    system: System, config: Config, workdir: str | Path, *, init: Model | None = None
) -> TrainingResult:
    """Trains or resumes, and exports the weights with the lowest validation loss.

    Args:
        system: Builds the task from `config.model` and `config.task`.
        config: The settings of the run.
        workdir: The directory or bucket URL for checkpoints, metrics and weights.
        init: A model to fine-tune, instead of randomly initialized variables.
    """
    with handle_stop_requests() as should_stop, ExitStack() as cleanup:
        return _Trainer(system, config, workdir, init, cleanup).run_stages(should_stop)


class _Trainer:
    """The mutable state of one run. `cleanup` releases its resources."""

    def __init__(
        self,
        system: System,
        config: Config,
        workdir: str | Path,
        init: Model | None,
        cleanup: ExitStack,
    ) -> None:
        self.config, self.workdir, self.init = config, resolve_workdir(workdir), init
        self.model_config = system.parse_model_config(config)
        self.batch_indices = compute_batch_indices(config)
        # Building all tasks now reports an error in a late phase before training starts.
        stages = [(stage, system.build_task(config, stage.task)) for stage in config.build_stages()]
        self.stages = [(stage, task) for stage, task in stages if stage.steps]
        # All stages validate on the same task, so that their losses are comparable.
        last_stage, self.validation_task = self.stages[-1]
        self.validation_cache = ValidationCache(self.validation_task, config, last_stage.task)
        if init:
            check_variables(init.params, self.validation_task.init_variables, "--init")

        self.lease = self._acquire_workdir(cleanup)
        self.checkpoints = CheckpointStore(self.workdir, config.keep_checkpoints)
        cleanup.push(self._close_checkpoints)
        self.step = self.checkpoints.latest_step
        state, self.best = self._restore_or_init_state()
        for stage, _ in self.stages:
            check_rate_scales(stage.optimizer, state.variables["params"])
        self.state = devices.replicate_tree(state)

        self.writer = None
        if devices.is_leader():
            self.writer = cleanup.enter_context(closing(MetricWriter(self.workdir, self.step)))
        self.tracer = StepTracer(config.trace_steps, self.workdir / "tensorboard")
        cleanup.callback(self.tracer.close)

    def run_stages(self, should_stop: Callable[[int], bool]) -> TrainingResult:
        if self.init and not self.step:
            self._run_validation()
        before = self.validation_cache.get_scores(0, self.init.params) if self.init else None
        if math.isfinite(self.best.loss):
            # The validation set may have changed since this loss was saved.
            self.best = self.best._replace(loss=self._get_best_scores()["loss"])
        if self.step == self.config.steps and self.step not in self.validation_cache:
            # `steps` was reduced to the step of a checkpoint that was never validated.
            self._run_validation()
        for stage, task in self.stages:
            if not self._run_stage(stage, task, should_stop):
                return TrainingResult(self.step)

        path = self.workdir / "weights.safetensors"
        if self.writer:
            self.writer.flush_metrics()
            weights = Weights(self.config.system, asdict(self.model_config), self.best.variables)
            replace_file(path, encode_weights(weights))
        return TrainingResult(self.step, str(path), self.best.step, before, self._get_best_scores())

    def _run_stage(self, stage: Stage, task: Task, should_stop: Callable[[int], bool]) -> bool:
        """Runs the remaining steps of `stage`. Returns False if `should_stop` ended it early."""
        config, train_step = self.config, build_step(task, self.config, stage)
        step_indices = range(max(stage.steps.start, self.step), stage.steps.stop)
        load_examples = partial(load_batch, task, self.batch_indices, validation=False)

        def is_due(interval: int) -> bool:
            return self.step % interval == 0 or self.step == config.steps

        meter, offsets = StepMeter(config.batch), (index * config.batch for index in step_indices)
        with prefetch_batches(load_examples, offsets) as batches:
            for index in step_indices:
                self.step = index + 1
                self.tracer.prepare_step(self.step, self.state)
                self.state, metrics = train_step(self.state, meter.wait_for_batch(batches))
                meter.record_step(metrics)

                is_stopping = should_stop(self.step) and self.step < config.steps
                should_save = is_stopping or is_due(config.checkpoint_every)
                should_validate = is_due(config.evaluate_every)
                should_log = is_due(config.log_every) or self.step == stage.steps.stop
                if should_save or should_validate or should_log:
                    self._check_divergence()
                    self._log_metrics(meter.summarize_steps())
                    if should_validate:
                        self._run_validation()
                    if should_save:
                        self._save_checkpoint()
                    if is_stopping:
                        return False
                    meter.reset()
        return True

    def _check_divergence(self) -> None:
        if step := int(devices.fetch_replica(self.state.diverged_at)):
            saved_step = self.checkpoints.latest_step
            outcome = (
                f"the checkpoint of step {saved_step} is kept"
                if saved_step
                else "no checkpoint was saved"
            )
            raise JaxcamError(f"the loss became non-finite at step {step}; {outcome}")

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        if self.writer:
            self.writer.record_metrics(self.step, metrics, {})
        _log.info(
            "step %d of %d: loss %.5g, %.0f examples/s, %.1f%% waiting for input",
            *(self.step, self.config.steps, metrics["loss"], metrics["examples_per_s"]),
            100 * metrics["input_wait_share"],
        )

    def _run_validation(self) -> None:
        variables = self.state.averaged_variables
        scores, results = self.validation_cache.compute_scores(self.step, variables)
        if not math.isfinite(scores["loss"]):
            raise JaxcamError(f"the validation loss is non-finite at step {self.step}")
        if scores["loss"] < self.best.loss:
            self.best = BestVariables(devices.fetch_replica(variables), scores["loss"], self.step)
        if self.writer:
            scalars = {f"validation/{name}": value for name, value in scores.items()}
            images = self.validation_task.render_images(results)
            self.writer.record_metrics(self.step, scalars, images)
        _log.info("step %d, validation: %s", self.step, format_scores(scores))

    def _get_best_scores(self) -> Scores:
        return self.validation_cache.get_scores(self.best.step, self.best.variables)

    def _restore_or_init_state(self) -> Checkpoint:
        init, task = self.init, self.validation_task
        variables = init.params if init else init_variables(task, self.config)
        checkpoint = Checkpoint(init_train_state(variables), BestVariables(variables, math.inf, 0))
        if self.step:
            checkpoint, scores = self.checkpoints.restore_latest(checkpoint)
            self.validation_cache.restore_scores(scores)
            self.step = self.checkpoints.latest_step
            _log.info("resumed from step %d", self.step)
        return checkpoint

    def _save_checkpoint(self) -> None:
        if self.lease and self.writer:
            self.lease.check_ownership()
            # Flushing first guarantees that the log has every row up to the checkpoint.
            self.writer.flush_metrics()
        scores = self.validation_cache.serialize_scores({0, self.best.step, self.step})
        checkpoint = Checkpoint(devices.fetch_replica(self.state), self.best)
        self.checkpoints.start_save(checkpoint, scores)

    def _close_checkpoints(self, error_type: type[BaseException] | None, *_: object) -> None:
        # Any other error may mean that a process has died, and waiting for its save would hang.
        is_orderly_exit = error_type is None or issubclass(error_type, JaxcamError)
        if is_orderly_exit or not devices.is_distributed():
            self.checkpoints.close()

    def _acquire_workdir(self, cleanup: ExitStack) -> Lease | None:
        """Process 0 acquires the lease and writes `run.json`. On failure, all processes raise."""
        if not devices.is_leader():
            if not devices.broadcast_from_leader(False):
                raise JaxcamError(f"process 0 could not use {self.workdir}; see its message")
            return None
        is_acquired = False
        try:
            lease = cleanup.enter_context(Lease(self.workdir))
            record_run(self.workdir, self.config, self.model_config, self.init)
            is_acquired = True
        finally:
            devices.broadcast_from_leader(is_acquired)
        return lease
