import json
import math
from contextlib import closing

import pytest
from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxcam import JaxcamError
from jaxcam.io.outputs import replace_file
from jaxcam.training.metric_writer import MetricWriter


def write_losses(workdir, resumed_step, losses_by_step):
    with closing(MetricWriter(epath.Path(workdir), resumed_step)) as writer:
        for step, loss in losses_by_step.items():
            writer.record_metrics(step, {"loss": loss}, {})
        writer.flush_metrics()
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def test_resume_discards_metrics_after_checkpoint(tmp_path):
    write_losses(tmp_path, 0, {1: 1.0, 2: 2.0, 3: 3.0})
    rows = write_losses(tmp_path, 1, {2: 5.0})
    assert rows == [{"step": 1, "loss": 1.0}, {"step": 2, "loss": 5.0}]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 1.0), (2, 5.0)]


def test_non_finite_metric_is_written_as_null(tmp_path):
    assert write_losses(tmp_path, 0, {1: math.inf}) == [{"step": 1, "loss": None}]


def test_failed_replacement_names_target_and_removes_temporary_file(tmp_path):
    (tmp_path / "metrics.jsonl").mkdir()
    with pytest.raises(JaxcamError, match=r"cannot write .*metrics\.jsonl"):
        replace_file(epath.Path(tmp_path / "metrics.jsonl"), b"{}")
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]
