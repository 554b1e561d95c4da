"""Converts a checkpoint of an earlier format when it is opened. No other module knows those formats.

A resume keeps the initial value of any state that a checkpoint lacks, so only changed state is converted.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from qtorch.spaces import Observations
from qtorch.types import StateDict, prefix_keys, select_prefix

# The constants of format 2's networks and of its Adam.
_ADVANTAGE_WEIGHT, _FIRST_BETA, _SECOND_BETA = 0.25, 0.9, 0.999
# More parameters move Q in the same direction than in format 1, so Adam's former steps could be unstable.
_FIRST_STEP_FRACTION = 0.5


def convert_checkpoint(
    version: int, tensors: StateDict, settings: dict[str, Any], observations: Observations, action_count: int
) -> StateDict:
    """Return the tensors in the current format. `settings` is updated in place."""
    if version == 1:
        tensors = _convert_format_1(tensors, settings, observations, action_count)
    if "run.agent.replay.has_next_observation" in tensors:
        tensors |= prefix_keys(**{"run.agent.replay": _convert_rings(select_prefix(tensors, "run.agent"))})
    if "run.weights.network" in tensors:
        settings["next_value"] = "double" if version == 1 or 0 < observations.size <= 64 else "capped"
    # Format 1 does not store the rates, and a resume computes them again if the budget differs.
    budget = 0 if version == 1 else settings.get("steps", settings.get("episodes", 0))
    return tensors | {"run.budget": torch.tensor(budget)}


def _convert_rings(agent: StateDict) -> StateDict:
    """From format 2's replay, in rings of [T, L, N, ...], to [L, N, T, ...] with the oldest step first."""
    rings = select_prefix(agent, "replay")
    has_next, next_observation = rings["has_next_observation"], rings["observation"].roll(-1, 0)
    next_observation[has_next] = rings["next_observation"].to(next_observation.dtype)
    rings["next_observation"], state = next_observation, {"step_count": agent["step_count"].view(1)}
    if "priorities.values" in agent:
        rings["priority"] = agent["priorities.values"].unflatten(1, has_next.shape[::2]).transpose(0, 1)
        state["max_priority"] = agent["priorities.maximum"]
    for name in rings.keys() - {"episode_ended", "counters", "step_count"}:
        state[name] = rings[name].roll(-int(rings["step_count"]), 0).movedim(0, 2)
    # The observations become one stream, in which a stored next observation has an entry of its own.
    widths = 1 + state.pop("has_next_observation").long()
    widths[:, :, -1:] = 2
    length = int(widths.sum(2).max())
    position = length - widths.flip(2).cumsum(2).flip(2)
    stream = next_observation.new_zeros(*widths.shape[:2], length, *next_observation.shape[3:])
    learners, envs = torch.arange(widths.shape[0])[:, None, None], torch.arange(widths.shape[1])[:, None]
    stream[learners, envs, position + 1] = state.pop("next_observation")
    stream[learners, envs, position] = state["observation"]
    return state | {"observation": stream, "position": position}


def _convert_format_1(
    tensors: StateDict, settings: dict[str, Any], observations: Observations, action_count: int
) -> StateDict:
    old = select_prefix(tensors, "run")
    # There are no checksums, but the generator's state is near the end of the file and is never zero.
    if not old["dice"][len(old["dice"]) // 2 :].any():
        raise ValueError("the end of the file is zeroed")
    state = _convert_trainer(old, settings)
    if tensors["album.tries"].shape == (observations.size, action_count):
        state["visits.visit_counts"] = tensors["album.tries"]
    weights, best, agent = (select_prefix(old, name) for name in ("weights", "best", "agent"))
    if "hidden" in settings:
        settings.setdefault("value_scale", 1.0)  # the targets were not normalized
        network = _NetworkConverter(observations, settings, action_count)
        weights, best = network.convert_weights(weights), best and network.convert_weights(best)
        agent = prefix_keys(learner=network.convert_learner(agent), replay=_convert_replay(agent))
        agent["step_count"] = agent.get("replay.step_count", torch.tensor([0]))[0]
    elif settings["agent"] == "model":
        agent = _convert_model(agent, weights["q"])
    elif "promised" in agent:
        agent["next_actions"] = agent["promised"]
    state |= prefix_keys(weights=weights, best=best, agent=agent)
    masks = {"masks": tensors["masks"]} if "masks" in tensors else {}
    return prefix_keys(run=state, history=select_prefix(tensors, "album")) | masks


def _convert_trainer(old: StateDict, settings: dict[str, Any]) -> StateDict:
    unchanged = ("schedule.", "final.", "env.", "best_score")
    state = {name: tensor for name, tensor in old.items() if name.startswith(unchanged)}
    if "env.state" in old and old["env.state"].ndim == 3:
        state["env.state"] = old["env.state"].permute(1, 2, 0)  # from [D, L, N]
    _, return_sums, length_sums = old["tally.earlier"] + old["tally.sums"]
    is_first_lane = torch.arange(settings["num_envs"]) == 0
    statistics = {
        "current_returns": old["tally.so_far"][0],
        "current_lengths": old["tally.so_far"][1],
        "return_sums": return_sums[:, None] * is_first_lane,
        "length_sums": length_sums[:, None] * is_first_lane,
        "min_rewards": old["tally.reward_range"][0, :, None].repeat(1, settings["num_envs"]),
        "max_rewards": old["tally.reward_range"][1, :, None].repeat(1, settings["num_envs"]),
        "episodes": old["tally.kept"],
        "episode_counts": old["tally.kept_count"][:, None],
    }
    seconds, logged_step_count, logged_seconds = old["clocks"].tolist()
    return prefix_keys(statistics=statistics) | {
        **state,
        "vector_step_count": old["rounds"],
        "generator": old["dice"],
        "clocks": torch.tensor([seconds, logged_seconds], dtype=torch.float64),
        "block": torch.tensor([0, 0, logged_step_count], dtype=torch.float64),
        "logged_totals": torch.cat([old["tally.earlier"], torch.zeros_like(old["tally.earlier"][:2])]),
        "evaluator.counts": torch.tensor([0, 0, 0, settings.get("final_episodes", 0)]),
    }


def _convert_model(state: StateDict, q: Tensor) -> StateDict:
    """Format 1 acts on Q itself, and buffers its transitions as [T, L, N]; those are counted here."""
    keys, totals = state["outcomes"], torch.stack([state["counts"], state["rewards"]], 1).double()
    if "outcome" in state:
        rewards = state["reward"][state["counted"]].double()
        keys, slots = torch.cat([keys, state["outcome"][state["counted"]]]).unique(return_inverse=True)
        samples = torch.cat([totals, torch.stack([torch.ones_like(rewards), rewards], 1)])
        totals = totals.new_zeros(len(keys), 2).index_add(0, slots, samples)
    masks = torch.cat([state["allowed"], torch.ones_like(state["allowed"][:1])])
    model = {"keys": keys, "counts": totals[:, 0].clone(), "reward_sums": totals[:, 1].clone()}
    return {"behavior_q": q.flatten(0, 1), "masks": masks} | prefix_keys(model=model)


def _convert_replay(state: StateDict) -> StateDict:
    """Format 1 does not record which actions were exploratory, so its returns stop only with an episode."""
    replay = select_prefix(state, "replay")
    if "done" not in replay:
        return {}
    done, step_count = replay.pop("done"), int(replay.pop("added"))
    starts_segment = done.roll(1, 0)
    starts_segment[step_count % len(done)] = True  # the oldest transition
    return replay | {
        "next_observation": replay["next_observation"].flatten(0, 2),
        "has_next_observation": torch.ones_like(done),
        "starts_segment": starts_segment,
        "is_outdated": torch.zeros_like(done),
        "episode_ended": done[(step_count - 1) % len(done)],
        "step_count": torch.tensor([step_count]),
    }


class _NetworkConverter:
    """Keeps the Q-values, up to rounding.

    Format 1 has LayerNorm, a plain linear head, and a one-hot group for every discrete column. Format 2 has
    RMSNorm, a dueling head, and one dense input for a column with the values 0 and 1.
    """

    def __init__(self, observations: Observations, settings: dict[str, Any], action_count: int) -> None:
        levels, columns = observations.levels, range(len(observations.levels))
        self._value_scale = settings["value_scale"]
        self._widths = [sum(count or 1 for count in levels), *settings["hidden"], action_count]
        dense = [x for x in columns if not levels[x] or (levels[x], observations.low[x]) == (2, 0)]
        self._is_continuous = [not levels[column] for column in dense]
        old_order = sorted(columns, key=lambda column: levels[column] > 0)  # continuous columns first
        offsets = accumulate((levels[column] or 1 for column in old_order), initial=0)
        starts = dict(zip(old_order, offsets, strict=False))
        one_hot_rows = [starts[x] + level for x in columns if x not in dense for level in range(levels[x])]
        # The former row of each row of the first layer, with the bias last; those of a binary column's 0.
        self._rows = [*(starts[column] + (levels[column] > 0) for column in dense), *one_hot_rows, -1]
        self._zero_rows = [starts[column] for column in dense if levels[column]]

    def _split_layers(self, parameters: Tensor) -> list[Tensor]:
        """From [L, P] to an [L, inputs + 1, outputs] copy of each layer, with the bias last."""
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(self._widths)]
        blocks = parameters.double().split([rows * columns for rows, columns in shapes], 1)
        return [block.unflatten(1, shape) for block, shape in zip(blocks, shapes, strict=True)]

    @staticmethod
    def _join_layers(hidden: list[Tensor], value: Tensor, advantages: Tensor) -> Tensor:
        head = torch.cat([value, advantages], -1)
        return torch.cat([block.flatten(1) for block in (*hidden, head[:, :-1].mT, head[:, -1])], 1).float()

    def _convert_parameters(self, parameters: Tensor) -> Tensor:
        first, *hidden, head = self._split_layers(parameters)
        # For a column with the values 0 and 1: rows[x] = rows[0] + x·(rows[1] − rows[0]).
        first[:, -1] += first[:, self._zero_rows].sum(1)
        first[:, [row + 1 for row in self._zero_rows]] -= first[:, self._zero_rows]
        # LayerNorm(x·W) = RMSNorm(x·W′), where each row of W′ is that of W minus its mean.
        hidden = [matrix - matrix.mean(-1, keepdim=True) for matrix in (first[:, self._rows], *hidden)]
        value = head.mean(-1, keepdim=True)
        return self._join_layers(hidden, value, (head - value) / _ADVANTAGE_WEIGHT)

    def _insert_binary_columns(self, statistics: Tensor, value: float) -> Tensor:
        """From a statistic of each continuous column, [..., D], to one of each dense column."""
        if not statistics.shape[-1]:
            return statistics
        result = statistics.new_full((*statistics.shape[:-1], len(self._is_continuous)), value)
        result[..., self._is_continuous] = statistics
        return result

    def convert_weights(self, weights: StateDict) -> StateDict:
        parameters = self._convert_parameters(weights["network"])
        return {
            "network": parameters,
            "input_mean": self._insert_binary_columns(weights["input_mean"], 0),
            "input_scale": self._insert_binary_columns(weights["input_scale"], 1),
            "value_offset": parameters.new_zeros(len(parameters), 1),
            "value_scale": parameters.new_full((len(parameters), 1), self._value_scale),
        }

    def convert_learner(self, state: StateDict) -> StateDict:
        """Adam keeps its second moment, without which its first steps would undo a converged policy."""
        update_count, ones = int(state["updates"]), torch.ones(len(state["target"]), 1)
        moment = state["adam_square"] / _FIRST_STEP_FRACTION**2 / (1 - _SECOND_BETA ** max(update_count, 1))
        first, *hidden, head = self._split_layers(moment)
        # The value's gradient is the sum of the actions', so its magnitude is at most the sum of theirs.
        value = head.sqrt().sum(-1, keepdim=True).square()
        hidden = [first[:, self._rows], *hidden]
        return {
            "adam_second_moment": self._join_layers(hidden, value, head * _ADVANTAGE_WEIGHT**2),
            "adam_first_rate": ones * (1 - _FIRST_BETA) / (1 - _FIRST_BETA ** (update_count + 1)),
            "adam_second_rate": ones * (1 - _SECOND_BETA) / (1 - _SECOND_BETA ** (update_count + 1)),
            "target": self._convert_parameters(state["target"]),
            "update_count": state["updates"] * ones.long(),
            "input_sums": self._insert_binary_columns(state["input_sums"], 0),
        }
