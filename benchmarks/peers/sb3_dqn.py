"""Stable-Baselines3's DQN with the settings that RL Zoo publishes, and on MinAtar with qtorch's layers."""

import argparse
import json
import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

EPISODE_COUNT = 100
MINATAR = "MinAtar/Breakout-v1"

# Steps and settings from hyperparams/dqn.yml of rl_zoo3 2.9.2. All three use two hidden layers of 256.
STEPS = {"CartPole-v1": 50_000, "Acrobot-v1": 100_000, "MountainCar-v0": 120_000, MINATAR: 500_000}
SETTINGS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1_000,
        "gamma": 0.99,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    "Acrobot-v1": {
        "learning_rate": 6.3e-4,
        "batch_size": 128,
        "buffer_size": 50_000,
        "learning_starts": 0,
        "gamma": 0.99,
        "target_update_interval": 250,
        "train_freq": 4,
        "gradient_steps": -1,
        "exploration_fraction": 0.12,
        "exploration_final_eps": 0.1,
    },
    "MountainCar-v0": {
        "learning_rate": 4e-3,
        "batch_size": 128,
        "buffer_size": 10_000,
        "learning_starts": 1_000,
        "gamma": 0.98,
        "target_update_interval": 600,
        "train_freq": 16,
        "gradient_steps": 8,
        "exploration_fraction": 0.2,
        "exploration_final_eps": 0.07,
    },
    # RL Zoo has none for MinAtar. These follow the DQN example in MinAtar's repository, except for the
    # optimizer and the update after every fourth step, which are Stable-Baselines3's defaults.
    MINATAR: {
        "learning_rate": 2.5e-4,
        "batch_size": 32,
        "buffer_size": 100_000,
        "learning_starts": 5_000,
        "target_update_interval": 1_000,
        "exploration_fraction": 0.2,
        "exploration_final_eps": 0.1,
    },
}


class ConvolutionalFeatures(BaseFeaturesExtractor):
    """The hidden layers of qtorch's default network for a 10×10×C image."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=128)
        self.layers = nn.Sequential(
            nn.Conv2d(observation_space.shape[-1], 16, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 8 * 8, 128),
            nn.RMSNorm(128, eps=1e-5, elementwise_affine=False),
            nn.ReLU(),
        )

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations.permute(0, 3, 1, 2))


def compute_greedy_return(model: DQN, env_id: str, seed: int) -> float:
    """Mean return of the first episode of each of EPISODE_COUNT fresh environments."""
    envs = gym.make_vec(env_id, EPISODE_COUNT, vectorization_mode="sync")
    observations, _ = envs.reset(seed=1_000_000 + seed * EPISODE_COUNT)
    returns, running = np.zeros(EPISODE_COUNT), np.ones(EPISODE_COUNT, bool)
    while running.any():
        actions, _ = model.predict(observations, deterministic=True)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", choices=SETTINGS, default="CartPole-v1")
    parser.add_argument("--steps", type=int, help="environment steps (default: RL Zoo's)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    network: dict[str, Any] = {"net_arch": [256, 256]}
    if args.env == MINATAR:
        from minatar.gym import register_envs

        register_envs()
        network = {"net_arch": [], "features_extractor_class": ConvolutionalFeatures}
    model = DQN(
        "MlpPolicy", args.env, policy_kwargs=network, seed=args.seed, device="cpu", **SETTINGS[args.env]
    )
    start = time.perf_counter()
    model.learn(args.steps or STEPS[args.env])
    trained = time.perf_counter()
    score = compute_greedy_return(model, args.env, args.seed)
    report = {
        "steps": model.num_timesteps,
        "train_seconds": trained - start,
        "compile_seconds": 0,
        "scores": [score],
        "score_seconds": time.perf_counter() - trained,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
