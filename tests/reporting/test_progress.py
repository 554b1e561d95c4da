import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from builders import Corridor

from qtorch.cli.main import main
from qtorch.reporting import progress
from qtorch.reporting.progress import ProgressObserver
from qtorch.training.plan import create_plan


def test_estimate_excludes_start_up_and_the_progress_before_a_resume(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PIPED_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    now = 0.0
    with progress.show_progress("training") as update:
        now = 30.0
        update(0.5, "")
        now = 130.0
        update(0.625, "step 7")
        time.sleep(0.2)
    assert capsys.readouterr().out.splitlines()[-1] == "training: 62%, 01:40 elapsed, 05:00 left, step 7"


def test_piped_output_gets_plain_lines_while_the_caller_blocks(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PIPED_INTERVAL_SECONDS", 0.01)
    with progress.show_progress("training") as update:
        update(0.25, "")
        update(0.5, "")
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
def test_model_is_suggested_once_for_a_table_with_slow_steps(
    settings, step_seconds, expected_count, capsys, monkeypatch
):
    plan, step = create_plan(settings), 0
    # The first intervals include 3 s of compilation each.
    clock = SimpleNamespace(monotonic=lambda: step * step_seconds + 3 * min(step // 10, 3))
    monkeypatch.setattr("qtorch.reporting.progress.time", clock)
    observer = ProgressObserver(lambda *_: None)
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
