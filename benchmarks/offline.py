"""The figures of docs/data.md and docs/export.md.

python benchmarks/offline.py verdicts|inventory|toy|cartpole|scale|export [options]; see --help.
"""

import argparse
import contextlib
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from deep_problems import Inventory
from finite_problems import create_inventory
from log_problems import NULL_LOGS, SIMULATORS, measure_return
from measure import format_median, measure_process, measure_training, print_header, print_row

import qtorch
from qtorch.mdp.policy_evaluation import evaluate_policies

COLUMNS = ("state", "action", "reward", "next_state", "terminated", "episode")
ONNXRUNTIME_SCRIPT = """import numpy, onnxruntime
session = onnxruntime.InferenceSession("p.onnx")
numpy.save("actions.npy", session.run(["action"], {"observation": numpy.load("inputs.npy")})[0])"""


def compute_inventory_return(orders: list[int]) -> float:
    """Return the exact expected return of the policy that orders `orders[stock]`."""
    mdp, time_limit = create_inventory()
    return float(evaluate_policies(mdp, torch.tensor([orders]), time_limit).returns)


def record_log(env: gymnasium.Env, row_count: int, seed: int, policy=None, epsilon: float = 1.0) -> dict:
    generator, rows, episode = np.random.default_rng(seed), [], 0
    state, _ = env.reset(seed=seed)
    for _ in range(row_count):
        is_random = generator.random() < epsilon
        action = int(generator.integers(env.action_space.n)) if is_random else policy(state)
        next_state, reward, terminated, truncated, _ = env.step(action)
        rows.append((state, action, reward, next_state, terminated, episode))
        state, episode = (env.reset()[0], episode + 1) if terminated or truncated else (next_state, episode)
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def is_covered(result: dict, value: float, key: str = "estimated_interval") -> bool:
    low, high = result[key]
    return low - 1e-9 * abs(value) <= value <= high + 1e-9 * abs(value)


def run_d3rlpy(options: argparse.Namespace, name: str, log: dict, seed: int) -> str:
    if not options.d3rlpy:
        return "not run"
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "log.npz"), **log)
        script = Path(__file__).resolve().parent / "peers" / "d3rlpy_cql.py"
        output = measure_process([options.d3rlpy, script, name, "log.npz", seed], directory)["output"]
    return "{return:.4g} in {seconds:.0f} s".format(**json.loads(output.splitlines()[-1]))


def select_actions(policy, states: np.ndarray) -> np.ndarray:
    return policy.batch_q_values(torch.from_numpy(states)).argmax(1).numpy()


def measure_verdicts(options: argparse.Namespace) -> None:
    """d3rlpy runs on the first log of each simulator."""
    print_header("log", "better", "worse", "covered", "width", "behavior", "return", "CPU seconds", "d3rlpy")
    seeds, generators = options.seeds or range(100, 120), NULL_LOGS | SIMULATORS
    for name in options.logs or generators:
        results, returns, seconds = [], [], []
        logs = [generators[name](np.random.default_rng(seed)) for seed in seeds]
        for log in logs:
            start_time = time.process_time()
            run = qtorch.train(data=log, save=False, **options.settings)
            seconds.append(time.process_time() - start_time)
            results.append(run.result)
            returns.append(
                measure_return(name, partial(select_actions, run.policy())) if name in SIMULATORS else 0
            )
        behavior = measure_return(name) if name in SIMULATORS else 0
        pairs = zip(results, returns, strict=True)
        print_row(
            name,
            *(sum(result["verdict"] == each for result in results) for each in ("better", "worse")),
            f"{sum(is_covered(x, y - behavior, 'improvement_interval') for x, y in pairs)} of {len(logs)}",
            format_median([np.ptp(result["improvement_interval"]) for result in results], ".2g"),
            f"{behavior:.4g}",
            format_median(returns, ".4g"),
            format_median(seconds, ".1f"),
            run_d3rlpy(options, name, logs[0], seeds[0]) if name in SIMULATORS else "",
        )


def measure_inventory(options: argparse.Namespace) -> None:
    print_header(
        "columns", "return", "at least 370", "estimate", "interval width", "covered", "better", "seconds"
    )
    logs = [record_log(Inventory(1.0), 20_000, seed) for seed in options.seeds or range(100, 120)]
    for columns in (COLUMNS[:5], (*COLUMNS[:3], *COLUMNS[4:])):
        runs = [
            qtorch.train(data={x: log[x] for x in columns}, save=False, **options.settings) for log in logs
        ]
        values = [compute_inventory_return(list(map(run.policy(), range(21)))) for run in runs]
        results = [run.result for run in runs]
        print_row(
            "with episode" if "episode" in columns else "with next_state",
            format_median(values, ".1f"),
            f"{sum(value >= 370 for value in values)} of {len(logs)}",
            format_median([result["estimated_value"] for result in results], ".0f"),
            format_median([np.ptp(result["estimated_interval"]) for result in results], ".0f"),
            f"{sum(map(is_covered, results, values))} of {len(logs)}",
            sum(result["verdict"] == "better" for result in results),
            format_median([result["train_seconds"] for result in results], ".2f"),
        )


def measure_toy_text(options: argparse.Namespace) -> None:
    print_header("environment", "behavior", "return", "optimum", "estimate", "covered")
    for name, row_count in (("FrozenLake-v1", 20_000), ("Taxi-v4", 100_000), ("CliffWalking-v1", 20_000)):
        results = []
        for seed in options.seeds or range(100, 105):
            env = gymnasium.make(name)
            log = record_log(
                env if env.spec.max_episode_steps else gymnasium.make(name, 200), row_count, seed
            )
            limit = env.spec.max_episode_steps or 200
            run = qtorch.train(data=log, env=name, max_episode_steps=limit, save=False, **options.settings)
            results.append(run.result)
        keys = ("behavior_value", "exact_return", "optimal_return", "estimated_value")
        covered_count = sum(is_covered(result, result["exact_return"]) for result in results)
        print_row(
            name,
            *(format_median([x[key] for x in results]) for key in keys),
            f"{covered_count} of {len(results)}",
        )


def balance_pole(state: np.ndarray) -> int:
    return int(state[2] + 0.1 * state[3] > 0)


def measure_cartpole(options: argparse.Namespace) -> None:
    print_header("seed", "behavior", "its estimate", "policy", "its estimate", "verdict", "seconds", "d3rlpy")
    for seed in options.seeds or range(100, 105):
        env = gymnasium.make("CartPole-v1")
        log = record_log(env, 50_000, seed, balance_pole, 0.3)
        result = qtorch.train(
            data=log, env="CartPole-v1", final_episodes=20, seed=seed, save=False, **options.settings
        ).result
        behavior, policy = (
            "{:.0f} ({:.0f} to {:.0f})".format(result[f"{key}_value"], *result[f"{key}_interval"])
            for key in ("behavior", "estimated")
        )
        returns = f"{result['logged_return']:.0f}", behavior, f"{result['greedy_return']:.0f}", policy
        peer = run_d3rlpy(options, "CartPole-v1", log, seed)
        print_row(seed, *returns, result["verdict"], f"{result['train_seconds']:.0f}", peer)


def write_large_log(path: Path, row_count: int, spread: int, prefix: str) -> None:
    """1,000 states and 8 actions. A successor is one of `spread` neighbors. A `prefix` makes states text."""
    import duckdb

    label = f"'{prefix}' || " * bool(prefix)
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute(
            f"SELECT setseed(0); COPY (SELECT {label}s AS state, a AS action, "
            f"round(sin(s + a) + random(), 4) AS reward, {label}((s + a + jump) % 1000) AS next_state, "
            "(random() < 0.01)::INT AS terminated FROM (SELECT floor(1000 * random())::INT AS s, "
            f"floor(8 * random())::INT AS a, floor({spread} * random())::INT AS jump "
            f"FROM range({row_count}))) TO '{path}'"
        )


def measure_scale(options: argparse.Namespace) -> None:
    print_header("log", "rows", "seconds", "CPU seconds", "MB")
    for name, spread, prefix in (("numbers.csv", 21, ""), ("text.csv", 21, "s"), ("dense.parquet", 1000, "")):
        for row_count in options.rows:
            with tempfile.TemporaryDirectory() as directory:
                write_large_log(Path(directory, name), row_count, spread, prefix)
                previous_seconds = sum(os.times()[2:4])
                measured = measure_training(f"--data {directory}/{name}")
            seconds = (measured["seconds"], sum(os.times()[2:4]) - previous_seconds)
            print_row(name, f"{row_count:,}", *(f"{x:.1f}" for x in seconds), f"{measured['megabytes']:.0f}")


class SpaceEnv(gymnasium.Env):
    """Random observations, with rewards that depend on them, so that the learned actions vary."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        phase = flatten_observation(self.observation).sum() + np.sum(np.cumsum(action))
        return self.reset()[0], float(np.sin(phase)), True, False, {}


def flatten_observation(observation) -> np.ndarray:
    if isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        return np.concatenate([flatten_observation(part) for part in parts])
    return np.ravel(observation)


class ConvolutionalNetwork(torch.nn.Sequential):
    def __init__(self, shape, action_count):
        layers = torch.nn.Conv1d(shape[0], 4, 2), torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.Flatten()
        super().__init__(*layers, torch.nn.Linear(4 * (shape[1] - 1), action_count))


def list_export_cases():
    """Yield a name, the settings of a short training, and a function that samples an observation."""
    spaces = gymnasium.spaces
    box, discrete = spaces.Box(-2, 2, (2, 3)), spaces.Discrete(3, start=-1)
    for name, observations, actions, variants in (
        ("Discrete from -5", spaces.Discrete(30, start=-5), discrete, "table double model mlp"),
        ("Tuple", spaces.Tuple([discrete, spaces.MultiBinary(3)]), spaces.MultiDiscrete([2, 3]), "model mlp"),
        ("Box", box, discrete, "table model mlp network"),
        ("Dict", spaces.Dict(a=spaces.Box(0, 1, (2,)), b=discrete), spaces.MultiBinary(2), "table mlp"),
        ("image", spaces.Box(0, 255, (6, 6, 2), np.uint8), discrete, "mlp"),
        ("seen states", spaces.MultiDiscrete([9] * 4), discrete, "seen"),
    ):
        for variant in variants.split():
            settings = {
                "double": {"rule": "double"},
                "network": {"agent": "mlp", "network": ConvolutionalNetwork},
                "seen": {"max_states": 2000},
            }.get(variant, {"agent": variant})
            env = partial(SpaceEnv, observations, actions)
            yield (
                f"{name}, {variant}",
                {"env": env, "steps": 2000, "backend": "eager"} | settings,
                observations.sample,
            )
    for agent in ("table", "mlp"):
        settings = {"env": "Taxi-v4", "agent": agent, "steps": 20_000, "backend": "eager"}
        yield f"Taxi with masks, {agent}", settings, spaces.Discrete(500).sample
    generator = np.random.default_rng(0)
    for name, sample, settings in (
        ("integers", lambda: int(generator.integers(-20, 20)) * 1001, {}),
        ("two columns", lambda: generator.integers(5, size=2) / 2, {}),
        ("continuous", lambda: generator.normal(size=2), {"steps": 200, "gamma": 0.5}),
    ):
        states, actions = np.array([sample() for _ in range(2000)]), generator.choice([-3, 0, 8], 2000)
        rewards = np.sin(states.reshape(2000, -1).sum(1) + actions)
        log = dict(zip(COLUMNS, (states, actions, rewards, states, np.ones(2000)), strict=False))
        yield f"log of {name}", {"data": log} | settings, sample


def measure_export(options: argparse.Namespace) -> None:
    from onnx.reference import ReferenceEvaluator

    print_header("space and agent", "distinct actions", "equal, of 10,000", "in onnxruntime")
    for name, settings, sample in list_export_cases():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            network = {"network": settings.get("network")}
            run = qtorch.train(out="run", **settings)
            policy, model = (
                qtorch.load(run, **network),
                ReferenceEvaluator(str(qtorch.export(run, "p.onnx", **network))),
            )
            observations = [sample() for _ in range(10_000)]
            expected = np.array(list(map(policy, observations))).reshape(10_000, -1)
            is_nested = isinstance(observations[0], dict | tuple)
            inputs = np.array(list(map(flatten_observation, observations)) if is_nested else observations)
            inputs = inputs.astype(np.int64 if inputs.ndim == 1 else np.float32)
            outputs = [model.run(["action"], {"observation": inputs})[0]]
            if options.onnxruntime:
                np.save("inputs.npy", inputs)
                measure_process([options.onnxruntime, "-c", ONNXRUNTIME_SCRIPT])
                outputs.append(np.load("actions.npy"))
        counts = [(output.reshape(10_000, -1) == expected).all(1).sum() for output in outputs]
        print_row(name, len(np.unique(expected, axis=0)), *counts)


def main() -> None:
    benchmarks = {
        "verdicts": measure_verdicts,
        "inventory": measure_inventory,
        "toy": measure_toy_text,
        "cartpole": measure_cartpole,
        "scale": measure_scale,
        "export": measure_export,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--logs", nargs="+", choices=NULL_LOGS | SIMULATORS, help="for verdicts")
    parser.add_argument("--seeds", type=int, nargs="+", help="of the logs")
    parser.add_argument(
        "--settings", type=json.loads, default={}, help='for train, such as {"agent": "table"}'
    )
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy")
    parser.add_argument(
        "--onnxruntime", metavar="PYTHON", help="an interpreter that has onnxruntime, for export"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7], help="for scale")
    options = parser.parse_args()
    benchmarks[options.name](options)


if __name__ == "__main__":
    main()
