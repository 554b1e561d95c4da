import json
import time
from pathlib import Path

import pytest
from builders import Corridor

from qtorch.cli.main import main
from qtorch.reporting import progress
from qtorch.reporting.progress_observer import ProgressObserver
from qtorch.training.plan import create_plan


def test_estimate_excludes_start_up_and_the_progress_before_a_resume():
    now = 0.0
    estimator = progress.ProgressEstimator("training", lambda: now)
    now = 30.0
    assert estimator.format_line() == "training: 0%, 0:30 elapsed, loading and compiling"
    estimator.update(0.5)
    now = 130.0
    estimator.update(0.51, "step 7")
    assert estimator.format_line() == "training: 51%, 2:10 elapsed, about 1:21:40 left, step 7"


def test_piped_output_gets_plain_lines_while_the_caller_blocks(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PIPED_INTERVAL_SECONDS", 0.01)
    with progress.show_progress("training") as update:
        update(0.25, "")
        update(0.5, "\x1b[2J")
        time.sleep(0.2)
    output = capsys.readouterr().out
    assert "training: 50%" in output and "left" in output and not {"\r", "\x1b"} & set(output)


@pytest.mark.parametrize(
    ("settings", "step_seconds", "expected_count"),
    [
        ({"env": Corridor}, 0.02, 1),
        ({"env": Corridor}, 1e-4, 0),
        ({"env": Corridor, "seeds": 1000}, 0.02, 0),  # 20 µs for each learner
        ({"env": Corridor, "agent": "model"}, 0.02, 0),
        ({"env": "grid"}, 0.02, 0),
    ],
)
def test_model_is_suggested_once_for_a_table_with_slow_steps(settings, step_seconds, expected_count, capsys):
    plan, step = create_plan(settings), 0
    # The first intervals include 3 s of compilation each.
    observer = ProgressObserver(lambda *_: None, lambda: step * step_seconds + 3 * min(step // 10, 3))
    observer.on_start(plan.settings, plan.env_spec)
    for step in range(0, 500, 10):
        observer.on_progress(step, step / 500, True)
    output = capsys.readouterr().out
    assert output.count("--agent model") == output.count("about 20 ms") == expected_count


def test_summary_names_the_backend_and_the_evaluation_steps(capsys):
    assert (
        main(
            [
                "train",
                "--env",
                "grid",
                "--steps",
                "400",
                "--num-envs",
                "4",
                "--backend",
                "eager",
                "--evals",
                "1",
                "--out",
                "run",
            ]
        )
        == 0
    )
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    eval_steps = json.loads(Path("run/result.json").read_text())["eval_steps"]
    assert "backend eager, 4 tensor environments" in lines and f"eval steps {eval_steps:,}" in lines
