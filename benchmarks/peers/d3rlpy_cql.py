"""d3rlpy's discrete CQL, with its defaults, on a CartPole log: python d3rlpy_cql.py LOG.npz SEED."""

import json
import sys
import time

import d3rlpy
import gymnasium
import numpy as np

log, seed = np.load(sys.argv[1]), int(sys.argv[2])
timeouts = np.append(np.diff(log["episode"]) != 0, True) & ~log["terminated"]
dataset = d3rlpy.dataset.MDPDataset(log["state"], log["action"], log["reward"], log["terminated"], timeouts)
d3rlpy.seed(seed)
start_time, learner = time.perf_counter(), d3rlpy.algos.DiscreteCQLConfig().create()
learner.fit(dataset, 5000, 5000, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
seconds, env = time.perf_counter() - start_time, gymnasium.make("CartPole-v1")
env.reset(seed=seed + 1000)
print(
    json.dumps(
        {"return": d3rlpy.metrics.evaluate_qlearning_with_environment(learner, env, 20), "seconds": seconds}
    )
)
