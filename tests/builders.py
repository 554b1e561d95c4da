"""Fixtures and helpers that many tests share."""

import os
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import qtorch
from qtorch.agents.registry import get_agent_definition
from qtorch.config.schema import Settings
from qtorch.envs.loading import load_env
from qtorch.kernels.backends.eager import EagerBackend
from qtorch.kernels.primitives import Batch
from qtorch.kernels.random import RandomStream
from qtorch.spaces import Observations
from qtorch.types import EnvRequest, Setup, Transition

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
COMMAND = [sys.executable, "-m", "qtorch"]
CHILD_ENV = os.environ | {"PYTHONPATH": str(ROOT)}


def train(**settings):
    return qtorch.train(save=False, **settings)


def make_column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def make_agent(states=4, actions=2, gammas=(0.9,), space=None, seed=0, masked=False, **settings):
    """An eager agent with the schema's defaults, which give the textbook algorithm."""
    settings = Settings(seed=seed, **settings)
    observations = Observations.of(space or spaces.Discrete(states))
    gamma, random_stream = make_column(*gammas), RandomStream(seed, CPU)
    setup = Setup(settings, observations, actions, gamma, random_stream, EagerBackend(CPU), masked)
    return get_agent_definition(settings.agent).build(setup)


def make_transition(state, action, reward, next_state, terminated=False, done=None, mask=None):
    """Each argument is a number, a list over N, or a list of those over L."""
    done = terminated if done is None else done
    parts = [
        torch.atleast_2d(torch.as_tensor(x)) for x in (state, action, reward, next_state, terminated, done)
    ]
    state, action, reward, next_state, terminated, done = (
        x.contiguous() for x in torch.broadcast_tensors(*parts)
    )
    mask = None if mask is None else torch.tensor(mask).expand(*state.shape, -1)
    return Transition(state, action, reward.float(), next_state, terminated, done, mask)


def make_vector_env(env, num_envs, learners=1, time_limit=None, seed=0, **arguments):
    env_spec = load_env({"env": env, "env_args": arguments})
    return env_spec.build(EnvRequest(learners, num_envs, time_limit, seed, CPU))


def step_vector_env(env, action):
    """Take `action`, [L, N], eagerly, and return the Transition."""
    env.buffers.action.copy_(action)
    env.step_on_host()
    if env.kernel is not None:
        env.kernel.step(Batch(0, *action.shape, 0, CPU), env.buffers)
    return env.buffers.copy_transition()


class RecordingObserver(qtorch.Observer):
    def __init__(self):
        self.transitions, self.active, self.snapshots = [], [], []

    def on_transition(self, transition, active):
        self.transitions.append(transition)
        self.active.append(active)

    def on_snapshot(self, snapshot):
        self.snapshots.append(snapshot)


class ConstantAgent:
    """A custom agent that always selects the last action."""

    def __init__(self, setup):
        self.q = torch.arange(float(setup.actions)).repeat(setup.learners, 1, 1)

    def q_values(self, observation):
        return self.q.expand(-1, observation.shape[1], -1)

    def act(self, observation, mask, epsilon):
        return self.q_values(observation).argmax(-1)

    def learn(self, transition, alpha, epsilon):
        return None

    def weights(self):
        return {"q": self.q}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Corridor(gymnasium.Env):
    """Positions 10 to 14 and actions −1 to 1; position 14 pays 1. `fault` corrupts step number `after`."""

    def __init__(self, fault=None, after=50):
        self.observation_space = spaces.Discrete(5, start=10)
        self.action_space = spaces.Discrete(3, start=-1)
        self.fault, self.after = fault, after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 10
        return self.position, {}

    def step(self, action):
        assert type(action) is int and -1 <= action <= 1
        self.position = max(10, self.position + action)
        self.after -= 1
        fault = self.fault if self.after == 0 else None
        if fault == "raise":
            raise RuntimeError("the simulator failed")
        arrived = self.position == 14
        reward = {"nan": np.nan, "inf": np.inf}.get(fault, float(arrived))
        return 99 if fault == "outside" else self.position, reward, arrived, False, {}


def read_events(directory):
    """For each tag in a run's event files, its (step, value) pairs in the order written."""
    found = {}
    for path in sorted(Path(directory).glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value))
    return found


def run_episodes(policy, env, episodes=1, seed=0):
    """The mean return on a Gymnasium environment."""
    total = 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=seed + episode)
        for _ in range(1000):
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total += reward
            if terminated or truncated:
                break
    return total / episodes
