"""An environment of one's own: `qtorch train --env docs/examples/corridor.py:Corridor`."""

import gymnasium
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Walk (0) or run (1) to the far end. Running covers two cells, but may send you back to the start."""

    def __init__(self, length=12, stumble=0.15):
        self.length, self.stumble = length, stumble
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action):
        if action == 1 and self.np_random.random() < self.stumble:
            self.position = 0
        else:
            self.position = min(self.length, self.position + 1 + int(action))
        return self.position, -1.0, self.position == self.length, False, {}
