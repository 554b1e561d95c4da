"""rejax's PQN on gymnax's CartPole-v1 with its published settings, vmapped over seeds."""

import argparse
import json
import math
import os
import time
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

EPISODES = 100

# From configs/gymnax/cartpole.yaml in rejax's repository.
STEPS = 524_288
SETTINGS = {
    "num_envs": 16,
    "num_steps": 128,
    "num_minibatches": 16,
    "num_epochs": 5,
    "learning_rate": 3e-4,
    "max_grad_norm": 10,
    "gamma": 0.99,
    "td_lambda": 0.9,
    "eps_start": 1,
    "eps_end": 0.05,
    "exploration_fraction": 0.5,
}


def make_pqn(steps: int) -> Any:
    """PQN without its periodic evaluation, which would count as training time."""
    # Imported late: it starts JAX's backend, after which the number of devices is fixed.
    from rejax import PQN

    pqn = PQN.create(env="CartPole-v1", total_timesteps=steps, eval_freq=steps, **SETTINGS)
    return pqn.replace(eval_callback=lambda *_: (), skip_initial_evaluation=True)


def train_learner(pqn: Any, key: Array) -> tuple[Any, Array]:
    """The final network's weights, and the environment steps taken."""
    state, _ = pqn.train(key)
    return state.q_ts.params, state.global_step


def compute_greedy_return(pqn: Any, key: Array, weights: Any) -> Array:
    from rejax.evaluate import evaluate

    # rejax's own `make_act` still explores on one step in 200.
    def act(observation: Array, _: Array) -> Array:
        return pqn.agent.apply(weights, observation[None])[0].argmax()

    _, returns = evaluate(act, key, pqn.env, pqn.env_params, EPISODES)
    return returns.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="independent learners")
    parser.add_argument("--seed", type=int, default=0, help="the first learner's seed; the others count up")
    parser.add_argument("--steps", type=int, default=STEPS, help="environment steps of each learner")
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="1 gives plain jit(vmap(train))")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="gpu needs jax[cuda13]")
    args = parser.parse_args()

    # XLA runs small steps on one core, so make each core a device and share the seeds out.
    jax.config.update("jax_num_cpu_devices", math.gcd(args.cores, args.seeds))
    pqn = make_pqn(args.steps)
    mesh, spec = Mesh(jax.devices(args.device), ("seeds",)), PartitionSpec("seeds")
    batched = jax.vmap(partial(train_learner, pqn))
    sharded = jax.shard_map(batched, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)

    start = time.perf_counter()
    keys = jax.vmap(jax.random.PRNGKey)(args.seed + jax.numpy.arange(args.seeds))
    train = jax.jit(sharded).lower(keys).compile()
    compiled = time.perf_counter()
    weights, steps = jax.block_until_ready(train(keys))
    trained = time.perf_counter()
    score = partial(compute_greedy_return, pqn, jax.random.PRNGKey(1_000_000 + args.seed))
    scores = jax.jit(jax.vmap(score))(jax.device_get(weights)).tolist()
    report = {
        "steps": sum(steps.tolist()),
        "train_seconds": trained - compiled,
        "compile_seconds": compiled - start,
        "scores": scores,
        "score_seconds": time.perf_counter() - trained,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
