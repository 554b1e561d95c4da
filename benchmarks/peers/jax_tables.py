"""Batched tabular Q-learning as one JAX program, jit(vmap(scan)): L tables with N environments each."""

import argparse
import json
import math
import os
import time
from functools import partial, reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from table_model import SCORED_TABLES, Model, load_model, score_tables

ALPHA, GAMMA, FINAL_EPSILON = 0.1, 0.99, 0.1
# With fewer environments on a core, waiting for the other cores at every step costs more than it gains.
MIN_ENVS_PER_CORE = 2_048
# Random numbers are drawn for this many environment steps at once: a call per step dominates small batches.
STEPS_PER_BLOCK = 16_384

# The table [S, A], the states [N], their rows of the table [N, A], and the episodes' ages [N].
Carry = tuple[Array, Array, Array, Array]


def epsilon_greedy(values: Array, explore: Array, draw: Array) -> Array:
    """Any action where exploring, else any of the best. values: [N, A]; the others and the result: [N]."""
    # XLA fuses a Python loop over the few actions into one pass; a cumsum along A it does not.
    columns = list(values.T)
    best = reduce(jnp.maximum, columns)
    seen = list(accumulate((explore | (column == best)).astype(jnp.int32) for column in columns))
    rank = (draw * seen[-1]).astype(jnp.int32)
    return sum((count <= rank).astype(jnp.int32) for count in seen[:-1])


def merged_update(table: Array, state: Array, action: Array, target: Array) -> Array:
    """Move a cell toward the mean of its n targets by 1 - (1 - alpha)^n. table: [S, A]; the rest: [N]."""
    # One complex scatter adds up the targets and their number in a single pass.
    hits = jnp.zeros(table.shape, jnp.complex64).at[state, action].add(target + 1j, mode="promise_in_bounds")
    hits = jax.lax.psum(hits, "envs")
    total, count = hits.real, hits.imag
    return table + (1 - (1 - ALPHA) ** count) * (total / jnp.maximum(count, 1) - table)


def learn(model: Model, blocks: int, block_size: int, num_envs: int, merge: bool, key: Array) -> Array:
    """Train one table, [S, A], on the `num_envs` environments that this core steps."""
    cumulative, next_states, rewards, terminals, starts = map(jnp.asarray, model[:-1])
    decay = (1 - FINAL_EPSILON) / max(blocks * block_size / 2, 1)

    def step(carry: Carry, inputs: tuple[Array, Array]) -> tuple[Carry, None]:
        table, state, values, age = carry
        epsilon, (explore_draw, action_draw, outcome_draw, start_draw) = inputs
        action = epsilon_greedy(values, explore_draw < epsilon, action_draw)

        thresholds = (cumulative[state, action, k] for k in range(cumulative.shape[2] - 1))
        outcome = sum((outcome_draw >= threshold).astype(jnp.int32) for threshold in thresholds)
        next_state, terminated = next_states[state, action, outcome], terminals[state, action, outcome]

        next_value = jnp.where(terminated, 0, reduce(jnp.maximum, table[next_state].T))
        target = rewards[state, action, outcome] + GAMMA * next_value
        if merge:
            table = merged_update(table, state, action, target)
        else:
            change = ALPHA * (target - table[state, action])
            table = table.at[state, action].add(change, mode="promise_in_bounds")

        done = terminated | (age + 1 == model.limit)
        state = jnp.where(done, starts[(start_draw * len(starts)).astype(jnp.int32)], next_state)
        # Carrying the next row ends every read of the old table before the write, so XLA need not copy it.
        return (table, state, table[state], jnp.where(done, 0, age + 1)), None

    def run_block(carry: Carry, block: Array) -> tuple[Carry, None]:
        epsilons = jnp.maximum(FINAL_EPSILON, 1 - decay * (block * block_size + jnp.arange(block_size)))
        draws = jax.random.uniform(jax.random.fold_in(key, block), (block_size, 4, num_envs))
        return jax.lax.scan(step, carry, (epsilons, draws))

    start_key, key = jax.random.split(jax.random.fold_in(key, jax.lax.axis_index("envs")))
    table = jnp.zeros(model.reward.shape[:2])
    state = jax.random.choice(start_key, starts, (num_envs,))
    carry, _ = jax.lax.scan(
        run_block, (table, state, table[state], jnp.zeros_like(state)), jnp.arange(blocks)
    )
    return carry[0]


def make_mesh(cores: int, learners: int, num_envs: int) -> Mesh:
    """XLA runs a scan of small steps on one core, so make each core a device and share the work out."""
    jax.config.update("jax_num_cpu_devices", cores)
    by_learner = math.gcd(cores, learners)
    by_env = math.gcd(cores // by_learner, num_envs)
    if num_envs // by_env < MIN_ENVS_PER_CORE:
        by_env = 1
    devices = np.array(jax.devices("cpu")[: by_learner * by_env])
    return Mesh(devices.reshape(by_learner, by_env), ("learners", "envs"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="FrozenLake8x8-v1")
    parser.add_argument("--learners", type=int, default=1, help="independent tables")
    parser.add_argument("--num-envs", type=int, default=1, help="environments of each learner")
    parser.add_argument("--steps", type=int, default=1_000_000, help="environment steps of each learner")
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="1 gives plain jit(vmap(scan))")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    model = load_model(args.env)
    if args.device == "cpu":
        mesh = make_mesh(args.cores, args.learners, args.num_envs)
    else:
        mesh = Mesh(np.array([jax.devices(args.device)[:1]]), ("learners", "envs"))
    iterations = math.ceil(args.steps / args.num_envs)
    block_size = max(1, min(iterations, STEPS_PER_BLOCK // (args.learners * args.num_envs)))
    while iterations % block_size:
        block_size -= 1
    blocks = iterations // block_size
    envs_per_core = args.num_envs // mesh.shape["envs"]
    learner = partial(learn, model, blocks, block_size, envs_per_core, args.num_envs > 1)
    spec = PartitionSpec("learners")
    sharded = jax.shard_map(jax.vmap(learner), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)

    start = time.perf_counter()
    keys = jax.random.split(jax.random.key(args.seed), args.learners)
    train = jax.jit(sharded).lower(keys).compile()
    compiled = time.perf_counter()
    tables = train(keys).block_until_ready()
    report = {
        "steps": args.learners * blocks * block_size * args.num_envs,
        "train_seconds": time.perf_counter() - compiled,
        "compile_seconds": compiled - start,
    }
    print(json.dumps(report | score_tables(model, np.asarray(tables[:SCORED_TABLES]))))


if __name__ == "__main__":
    main()
