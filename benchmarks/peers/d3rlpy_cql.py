"""d3rlpy's discrete CQL, with its defaults: python d3rlpy_cql.py NAME LOG.npz SEED.

NAME is a Gymnasium environment or a simulator of log_problems.py. The seconds are CPU seconds.
"""

import json
import sys
import time
from pathlib import Path

import d3rlpy
import gymnasium
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))
from log_problems import SIMULATORS, measure_return

name, log, seed = sys.argv[1], np.load(sys.argv[2]), int(sys.argv[3])
timeouts = np.append(np.diff(log["episode"]) != 0, True) & ~log["terminated"]
dataset = d3rlpy.dataset.MDPDataset(log["state"], log["action"], log["reward"], log["terminated"], timeouts)
d3rlpy.seed(seed)
start_time, learner = time.process_time(), d3rlpy.algos.DiscreteCQLConfig().create()
learner.fit(dataset, 5000, 5000, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
seconds = time.process_time() - start_time
if name in SIMULATORS:
    mean_return = measure_return(name, learner.predict)
else:
    env = gymnasium.make(name)
    env.reset(seed=seed + 1000)
    mean_return = d3rlpy.metrics.evaluate_qlearning_with_environment(learner, env, 20)
print(json.dumps({"return": mean_return, "seconds": seconds}))
