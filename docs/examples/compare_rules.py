"""Two rules, 500 seeds each, on an environment of one's own. Writes figures and a CSV under runs/."""

import sys

from corridor import Corridor

import qtorch

study = qtorch.sweep(
    vary={"rule": ["q", "sarsa"]},
    env=Corridor,
    seeds=int(sys.argv[1]) if len(sys.argv) > 1 else 500,
    steps=2000,
    alpha=0.2,
    max_episode_steps=50,
)
print(study)
print(f"results.csv, curves.png and sensitivity.png are in {study.path}")
