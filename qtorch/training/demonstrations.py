"""`--demonstrations`: logged transitions as an online agent's first experience."""

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Overrides
from qtorch.errors import UsageError
from qtorch.logs.dataset import Dataset
from qtorch.offline.environment import EnvAdapter
from qtorch.types import Agent, EnvSpec, KernelAgent, Rates, Setup, Transition


def _encode_states(dataset: Dataset, states: np.ndarray, env_spec: EnvSpec) -> Tensor:
    """From the log's encoding, [K] or [K, D], through its labels, to the environment's."""
    logged, space = dataset.observations, env_spec.observations
    codes = np.array(logged.states).T[states] if logged.finite else states
    columns = [
        codes[:, index] if labels is None else np.array(labels, float)[codes[:, index].astype(int)]
        for index, labels in enumerate(logged.labels)
    ]
    values = np.stack(columns, 1)
    is_member = (space.low <= values) & (values <= space.high) & (values % 1 == 0)
    if not (is_valid := np.where(space.levels, is_member, np.isfinite(values)).all(1)).all():
        raise UsageError(
            f"{dataset.name} has the state {values[is_valid.argmin()]}; {env_spec.name} does not"
        )
    if space.finite:
        return torch.from_numpy(np.ravel_multi_index(tuple((values - space.low).astype(int).T), space.levels))
    return torch.from_numpy(values).float()


def convert_log(dataset: Dataset, env_spec: EnvSpec, overrides: Overrides) -> Transition:
    """Return the K transitions with a known outcome, each tensor [K, ...], in the environment's encoding."""
    actions = EnvAdapter(env_spec, dataset.observations, dataset.actions, overrides).action_indices
    has_successor = not dataset.observations.finite or dataset.next_observation < dataset.observations.size
    if not len(rows := np.flatnonzero(dataset.terminated | (dataset.is_transition & has_successor))):
        raise UsageError(
            f"no row of {dataset.name} terminates or leads to a logged state; log whole episodes"
        )
    states, next_states, is_final = (
        dataset.observation[rows],
        dataset.next_observation[rows],
        dataset.terminated[rows],
    )
    next_states[is_final] = states[is_final]
    observation, next_observation = (_encode_states(dataset, x, env_spec) for x in (states, next_states))
    reward, terminated = torch.from_numpy(dataset.reward[rows]).float(), torch.from_numpy(is_final)
    done = terminated | (observation.roll(-1, 0) != next_observation).reshape(len(rows), -1).any(1)
    mask = torch.ones(len(rows), env_spec.actions.size, dtype=torch.bool)
    if dataset.next_allowed_actions is not None:
        mask[:, actions] = torch.from_numpy(dataset.next_allowed_actions[rows])
    return Transition(
        observation, actions[dataset.action[rows]], reward, next_observation, terminated, done, mask
    )


@torch.no_grad()
def replay_log(log: Transition, agent: Agent, setup: Setup, rates: Rates) -> None:
    """Pass the log to `agent.learn`. Each of the N environments reads it cyclically from its own offset."""
    row_count, env_count = len(log.action), setup.settings.num_envs
    # A table has no replay buffer, so a reward reaches the start of its episode only in reverse order.
    is_reversed = isinstance(agent, KernelAgent)
    offsets = (torch.arange(env_count) * row_count // env_count).expand(setup.learners, -1)
    step_count = -(-(setup.settings.demonstration_steps or row_count) // env_count)
    for index in range(step_count):
        rows = (offsets + (-1 - index if is_reversed else index)) % row_count
        step = Transition._make(x[rows].to(setup.device) for x in log if x is not None)
        done = step.done | is_reversed | (index == step_count - 1)
        agent.learn(step._replace(done=done, next_mask=step.next_mask if setup.masked else None), *rates)
