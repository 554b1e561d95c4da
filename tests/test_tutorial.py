"""The tutorial's code, and what its text and its answers say about it."""

import re

import pytest
import torch
from builders import ROOT

TEXT = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", TEXT, re.S)
START_VALUE = -0.1 * sum(0.9**step for step in range(5)) + 10 * 0.9**5


def run_blocks(*blocks):
    names = {}
    with torch.random.fork_rng():
        for code in blocks:
            exec(code, names)
    return names


def compute_late_return(result):
    late = [total for iteration, total in result[1] if iteration >= 600]
    return sum(late) / len(late)


def test_each_step_shows_what_the_text_says():
    names = run_blocks(*BLOCKS)
    assert f"{START_VALUE:.3f}" in TEXT and names["batched"][256][0][-1] == pytest.approx(
        START_VALUE, abs=1e-3
    )
    assert names["single"][0][299] < 1 and names["single"][0][-1] == pytest.approx(START_VALUE, abs=0.3)
    naive, replay_only, dqn = (names[name] for name in ("naive", "replay_only", "dqn"))
    assert 1.5 * compute_late_return(naive) < min(compute_late_return(replay_only), compute_late_return(dqn))
    assert max(replay_only[0]) > 150 and 35 < dqn[0][-1] <= max(dqn[0]) < 80
    assert names["run"].result["greedy_return"] > compute_late_return(dqn)


def test_accumulated_writes_diverge():
    accumulating_line = re.search(r"`(self\.q\.index_put_.*?)`", TEXT)[1]
    definitions = re.sub(r"self\.q\[.*\] \+= .*", accumulating_line, BLOCKS[0].split("single =")[0])
    names = run_blocks(definitions, "values, _ = train(TableAgent(), 'grid', 256, 100, epsilon=0.5)")
    assert max(map(abs, names["values"])) > 1000
