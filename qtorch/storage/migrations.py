"""From format 1 to format 2. Each agent's definition migrates its own weights and state."""

from typing import Any

import torch
from torch import Tensor

from qtorch.types import StateDict, prefix_keys, select_prefix


def check_format_1(generator_state: Tensor) -> None:
    """Format 1 has no checksums, but its generator state is near the end of the file and is never zero."""
    if not generator_state[len(generator_state) // 2 :].any():
        raise ValueError("the end of the file is zeroed")


def migrate_settings(overrides: dict[str, Any]) -> dict[str, Any]:
    """A format-1 network without a stored value_scale has a fixed scale of 1, not normalized targets."""
    return {"value_scale": 1.0} | overrides if "hidden" in overrides else overrides


def migrate_trainer_state(stored: StateDict, initial: StateDict, final_episode_count: int) -> StateDict:
    """Convert all of a format-1 checkpoint except the agent. `initial` is a new trainer's state."""
    old = select_prefix(stored, "run")
    state = initial | {
        name: tensor
        for name, tensor in old.items()
        if name.startswith(("schedule.", "final.", "env.", "best_score"))
    }
    if "env.state" in old and old["env.state"].ndim == 3:
        state["env.state"] = old["env.state"].permute(1, 2, 0)  # from [D, L, N]
    if (
        "visits.visit_counts" in initial
        and initial["visits.visit_counts"].shape == stored["album.tries"].shape
    ):
        state["visits.visit_counts"] = stored["album.tries"]

    def assign_to_first_lane(totals: Tensor, name: str) -> Tensor:
        return (
            initial[f"statistics.{name}"]
            .cpu()
            .index_copy(1, torch.tensor([0]), totals[:, None].to(initial[f"statistics.{name}"].dtype))
        )

    _, return_sums, length_sums = old["tally.earlier"] + old["tally.sums"]
    statistics = {
        "current_returns": old["tally.so_far"][0],
        "current_lengths": old["tally.so_far"][1],
        "return_sums": assign_to_first_lane(return_sums, "return_sums"),
        "length_sums": assign_to_first_lane(length_sums, "length_sums"),
        "min_rewards": assign_to_first_lane(old["tally.reward_range"][0], "min_rewards"),
        "max_rewards": assign_to_first_lane(old["tally.reward_range"][1], "max_rewards"),
        "episodes": old["tally.kept"],
        "episode_counts": old["tally.kept_count"][:, None],
    }
    seconds, logged_step_count, logged_seconds = old["clocks"].tolist()
    logged_totals = torch.cat([old["tally.earlier"], torch.zeros_like(old["tally.earlier"][:2])])
    return (
        state
        | prefix_keys(statistics=statistics)
        | {
            "vector_step_count": old["rounds"],
            "generator": old["dice"],
            "clocks": torch.tensor([seconds, logged_seconds], dtype=torch.float64),
            "block": torch.tensor([0, 0, logged_step_count], dtype=torch.float64),
            "logged_totals": logged_totals,
            "evaluator.counts": torch.tensor([0, 0, 0, final_episode_count]),
        }
    )
