"""The time of one greedy action of Stable-Baselines3's DQN on CartPole, with untrained weights."""

import argparse
import json
import timeit

import torch
from stable_baselines3 import DQN

CALL_COUNT = 5000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, nargs="+", default=[64, 64])
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": args.hidden}, device="cpu")
    observation = model.observation_space.sample().clip(-1, 1)
    seconds = timeit.repeat(
        lambda: model.predict(observation, deterministic=True), number=CALL_COUNT, repeat=3
    )
    print(json.dumps({"microseconds": [1e6 * each / CALL_COUNT for each in seconds]}))


if __name__ == "__main__":
    main()
