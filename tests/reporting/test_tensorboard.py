"""Event files, as TensorBoard's own readers see them."""

import io
import random
import subprocess
import sys
from pathlib import Path

import pytest
from builders import CHILD_ENV, ROOT, ConstantAgent, Corridor
from tensorboard import context
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups
from tensorboard.summary.writer.record_writer import RecordWriter

import qtorch
from qtorch.api import recorder
from qtorch.reporting.tensorboard import encode_record


def load_runs(directory):
    multiplexer = EventMultiplexer(tensor_size_guidance={"scalars": 0, "images": 0, "text": 0})
    return multiplexer.AddRunsFromDirectory(directory).Reload()


def query_hparams(directory):
    provider = MultiplexerDataProvider(load_runs(directory), directory)
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    arguments = context.RequestContext(), backend, ""
    experiment = get_experiment.Handler(*arguments, api_pb2.GetExperimentRequest(include_metrics=True)).run()
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=100)
    return experiment, list_session_groups.Handler(*arguments, request).run().session_groups


def test_records_equal_those_of_tensorboards_writer():
    for size in (0, 1, 7, 300, 5000):
        data, expected = random.Random(size).randbytes(size), io.BytesIO()
        RecordWriter(expected).write(data)
        assert encode_record(data) == expected.getvalue()


def test_hparams_keeps_runs_with_equal_base_names_apart_and_opens_on_their_score():
    runs = [
        qtorch.train(out="logs/a/run", steps=2000, env="grid"),
        qtorch.train(out="logs/b/run", steps=2000, env=Corridor, max_episode_steps=9),
    ]
    experiment, groups = query_hparams("logs")
    assert experiment.metric_infos[0].name.tag == "evaluation/score"
    scores = {
        group.name: value.value
        for group in groups
        for value in group.metric_values
        if value.name.tag == "evaluation/score"
    }
    assert scores == {"a/run": runs[0].scores.float().item(), "b/run": runs[1].scores.float().item()}


def test_score_of_a_log_is_its_estimate():
    run = qtorch.train(data=ROOT / "docs/examples/log.csv", out="logs/run")
    (event,) = load_runs("logs").Tensors("run", "evaluation/score")
    assert event.tensor_proto.float_val[0] == pytest.approx(run.result["estimated_value"])


def test_hparams_of_a_sweep_opens_on_the_varied_settings():
    qtorch.sweep({"steps": [1000, 30_000], "slip": [0, 0.1]}, env="grid", out="s", jobs=1)
    experiment, groups = query_hparams("s")
    assert [info.name for info in experiment.hparam_infos if info.differs] == ["env.slip", "steps"]
    assert [info.name for info in experiment.hparam_infos[:2]] == ["env.slip", "steps"] and len(groups) == 4


class Crash(qtorch.Observer):
    """Flushes events past the last checkpoint, as a kill between the two writes does, and then fails."""

    def __init__(self, progress, monkeypatch):
        self.progress, self.monkeypatch = progress, monkeypatch

    def on_snapshot(self, snapshot):
        if snapshot.progress >= self.progress:
            self.monkeypatch.setattr(recorder, "write_tensors", lambda *arguments: 1 / 0)


def test_running_tensorboard_shows_each_step_once_after_crashes_and_resumes(monkeypatch):
    settings = {"env": "grid", "steps": 4000, "num_envs": 1}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        qtorch.train(out="logs/run", observers=[Crash(0.5, patch)], **settings)
    multiplexer = load_runs("logs")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(recorder, "write_tensors", lambda *arguments: 1 / 0)
        qtorch.train(resume="logs/run")
    multiplexer.Reload()
    for _ in range(2):  # the second resume finds the run finished
        qtorch.train(resume="logs/run")
        multiplexer.Reload()
    qtorch.train(out="logs/expected", **settings)
    fresh = load_runs("logs")
    for reader in (multiplexer, fresh):
        for tag in ("exploring/epsilon", "evaluation/score", "settings", "summary", "policy/values"):
            steps = [event.step for event in reader.Tensors("run", tag)]
            assert steps == [event.step for event in fresh.Tensors("expected", tag)], tag


@pytest.mark.skipif(sys.platform == "win32", reason="needs * and < in a file name")
def test_text_tab_has_the_summary_and_the_diagnosis_as_plain_text():
    Path("*a*<b>.txt").write_text("A = 1\nAS..G")
    run = qtorch.train(env="*a*<b>.txt", gamma=0.1, steps=2000, out="logs/run")
    summary, diagnosis = (
        markdown_to_safe_html(load_runs("logs").Tensors("run", tag)[0].tensor_proto.string_val[0])
        for tag in ("summary", "diagnosis")
    )
    assert "table on *a*&lt;b&gt;.txt: 2,000 steps" in summary and "exact return" in summary
    assert next(iter(run.result["diagnosis"].values()))[:15] in diagnosis


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_training_logs_images_without_importing_matplotlib_or_the_tensorflow_stub():
    code = "import sys, qtorch.cli.main as m; m.main(sys.argv[1:]); "
    code += "sys.exit(any('matplotlib' in name or 'tensorflow' in name for name in sys.modules))"
    command = [sys.executable, "-c", code, "train", "--steps", "2000", "--out", "logs/run"]
    assert subprocess.run(command, env=CHILD_ENV, capture_output=True).returncode == 0
    assert load_runs("logs").Tensors("run", "policy/visits")[-1].step == 2000


def test_any_name_of_an_agents_scalar_is_logged():
    class Agent(ConstantAgent):
        def get_metrics(self):
            return {"<b>$a$ é": 1, "b\x1b[2J\udcff": 2, "infinite": float("inf")}

    run = qtorch.train(env=Corridor, agent=Agent, steps=100, out="logs/run")
    tags = {tag for tag in load_runs("logs").Runs()["run"]["tensors"] if tag.startswith("agent/")}
    assert tags == {"agent/<b>$a$ é", "agent/b\\x1b[2J?", "agent/infinite"}
    assert qtorch.evaluate(run, env=Corridor, agent=Agent)["greedy_return"] == 1
