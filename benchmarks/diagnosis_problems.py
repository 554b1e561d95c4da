"""Plain Gymnasium classes for the corpus of diagnosis.py. qtorch has no model of any of them."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Problem(gymnasium.Env):
    """A subclass defines `start`, `advance`, `observe`, and `select_action`, a near-optimal policy."""

    action_space, horizon = spaces.Discrete(2), 10**9

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start()
        return self.observe(), {}

    def step(self, action):
        reward, terminated = self.advance(action)
        self.time += 1
        return self.observe(), float(reward), bool(terminated), self.time >= self.horizon, {}

    def sample_index(self, count):
        return int(self.np_random.random() * count)


class Cue(Problem):
    """The last step pays for the action that the first observation names."""

    def __init__(self, length=4, is_visible=False):
        self.length, self.is_visible = length, is_visible
        self.observation_space = spaces.MultiDiscrete([length + 2, 3])

    def start(self):
        self.cue = self.sample_index(2)

    def advance(self, action):
        return self.time == self.length and action == self.cue, self.time == self.length

    def observe(self):
        return np.array([self.time, self.cue if self.is_visible or not self.time else 2])

    def select_action(self):
        return self.cue


class Echo(Problem):
    """Each step pays for naming the symbol of `lag` steps ago."""

    observation_space, action_space, horizon = spaces.Discrete(4), spaces.Discrete(4), 20

    def __init__(self, lag=1):
        self.lag = lag

    def start(self):
        self.symbols = [self.sample_index(4)] * (1 + self.lag)

    def advance(self, action):
        self.symbols.append(self.sample_index(4))
        return action == self.symbols.pop(0), False

    def observe(self):
        return self.symbols[-1]

    def select_action(self):
        return self.symbols[0]


class Puck(Problem):
    """Keep a puck on an unstable ridge. Each step pays 1."""

    horizon = 60

    def __init__(self, shows_velocity=True):
        self.observation_space = spaces.Box(-2, 2, (1 + shows_velocity,), np.float32)

    def start(self):
        self.position, self.velocity = self.np_random.uniform(-0.2, 0.2), self.np_random.uniform(-0.1, 0.1)

    def advance(self, action):
        self.position += self.velocity
        self.velocity += 0.04 * self.position + 0.12 * (action - 0.5)
        return 1, abs(self.position) > 1

    def observe(self):
        return np.float32([self.position, self.velocity][: self.observation_space.shape[0]])

    def select_action(self):
        return int(self.position + 4 * self.velocity < 0)


class Lock(Problem):
    """Only `length` right actions in a row pay 1. A wrong one ends the episode and pays `consolation`."""

    def __init__(self, length=16, consolation=0.0):
        self.length, self.consolation = length, consolation
        self.observation_space = spaces.Discrete(length + 1)

    def start(self):
        pass

    def advance(self, action):
        if action != self.select_action():
            return self.consolation, True
        return self.time == self.length - 1, self.time == self.length - 1

    def observe(self):
        return self.time

    def select_action(self):
        return self.time * 7 % 5 % 2


class Deposit(Problem):
    """The first action takes 1 now, or 2 after `delay` steps."""

    def __init__(self, delay=20):
        self.delay, self.observation_space = delay, spaces.Discrete(delay + 2)

    def start(self):
        pass

    def advance(self, action):
        return (
            (1, True)
            if self.time == action == 0
            else (2 * (self.time == self.delay), self.time == self.delay)
        )

    def observe(self):
        return self.time

    def select_action(self):
        return 1


class Factory(Problem):
    """Action 0 earns the square of the level, with noise. Action 1 costs 1 and probably raises the level."""

    observation_space, horizon = spaces.Discrete(4), 30

    def start(self):
        self.level = 0

    def advance(self, action):
        self.level = min(3, self.level + (action and self.np_random.random() < 0.4))
        return -1 if action else 0.5 + self.level**3 / 9 + self.np_random.normal(0, 0.3), False

    def observe(self):
        return int(self.level)

    def select_action(self):
        return int(self.level < 3)


class Sorter(Problem):
    """Each step pays for comparing the first two of `size` random digits or real numbers."""

    horizon = 10

    def __init__(self, size=4, is_discrete=True):
        self.size, self.is_discrete = size, is_discrete
        self.observation_space = (
            spaces.MultiDiscrete([10] * size) if is_discrete else spaces.Box(0, 10, (size,))
        )

    def start(self):
        self.features = (10 * self.np_random.random(self.size)).astype(
            int if self.is_discrete else np.float32
        )

    def advance(self, action):
        reward = action == self.select_action()
        self.start()
        return reward, False

    def observe(self):
        return self.features

    def select_action(self):
        return int(self.features[0] > self.features[1])


class Shop(Problem):
    """Order 0, 2, 4 or 6 items for a random demand. Orders and stock cost money."""

    observation_space, action_space, horizon = spaces.Discrete(13), spaces.Discrete(4), 20

    def start(self):
        self.stock = 0

    def advance(self, action):
        stock = min(12, self.stock + 2 * action)
        self.stock = max(0, stock - self.sample_index(5))
        return 3 * (stock - self.stock) - 2 * action - 3 * (action > 0) - 0.3 * self.stock, False

    def observe(self):
        return int(self.stock)

    def select_action(self):
        return 3 * (self.stock < 2)


class Room(Problem):
    """Walk from a random cell to the center. Each step costs 1, and `slip` of the moves are random."""

    action_space = spaces.Discrete(4)

    def __init__(self, size=9, slip=0.0):
        self.size, self.slip, self.horizon = size, slip, 6 * size
        self.observation_space = spaces.Discrete(size * size)

    def start(self):
        self.cell = [self.sample_index(self.size), self.sample_index(self.size)]

    def advance(self, action):
        axis, is_forward = divmod(self.sample_index(4) if self.np_random.random() < self.slip else action, 2)
        self.cell[axis] = min(max(self.cell[axis] + 2 * is_forward - 1, 0), self.size - 1)
        return -1, self.cell == [self.size // 2] * 2

    def observe(self):
        return self.cell[0] * self.size + self.cell[1]

    def select_action(self):
        axis = int(self.cell[0] == self.size // 2)
        return 2 * axis + (self.cell[axis] < self.size // 2)


class KeyDoor(Problem):
    """Cell 0 has a key, and cell 5 is a door that ends the episode. It pays 1 with the key, and else 0.2."""

    horizon = 20

    def __init__(self, shows_key=False):
        self.shows_key, self.observation_space = shows_key, spaces.MultiDiscrete([6, 2])

    def start(self):
        self.cell, self.has_key = 2 + self.sample_index(2), False

    def advance(self, action):
        self.cell = max(0, self.cell + 2 * action - 1)
        self.has_key |= self.cell == 0
        return (self.cell == 5) * (1 if self.has_key else 0.2), self.cell == 5

    def observe(self):
        return np.array([self.cell, self.has_key and self.shows_key])

    def select_action(self):
        return int(self.has_key)


class Valve(Problem):
    """Keep a level near 0. An action moves it `delay` steps later."""

    observation_space, horizon = spaces.Box(-3, 3, (1,)), 25

    def __init__(self, delay=2):
        self.delay = delay

    def start(self):
        self.level, self.pending = self.np_random.uniform(-1, 1), [0.0] * self.delay

    def advance(self, action):
        self.pending.append(action - 0.5)
        self.level = min(max(self.level + self.pending.pop(0) + self.np_random.normal(0, 0.05), -3), 3)
        return -abs(self.level), False

    def observe(self):
        return np.float32([self.level])

    def select_action(self):
        return int(self.level + sum(self.pending) < 0)


class Trench(Problem):
    """Every step descends a row. Moving right costs a little, and only the last column pays 1."""

    def __init__(self, size=12):
        self.size, self.observation_space = size, spaces.MultiDiscrete([size + 1, size + 1])

    def start(self):
        self.column = 0

    def advance(self, action):
        moves_right = action == self.select_action()
        self.column = max(0, self.column + 2 * moves_right - 1)
        return (self.column == self.size) - 0.001 * moves_right, self.time == self.size - 1

    def observe(self):
        return np.array([self.time, self.column])

    def select_action(self):
        return (3 * self.time + self.column) % 5 % 2


class Fishery(Problem):
    """Harvest 0 to 3 units. The stock grows at random, and in proportion to its size."""

    observation_space, action_space, horizon = spaces.Discrete(13), spaces.Discrete(4), 40

    def start(self):
        self.stock = 4

    def advance(self, action):
        catch = min(action, self.stock)
        self.stock = min(12, self.stock - catch + int(self.np_random.binomial(self.stock - catch, 0.25)))
        return catch, False

    def observe(self):
        return int(self.stock)

    def select_action(self):
        return 3 if self.time > 33 else min(3, max(0, self.stock - 9))


class Road(Problem):
    """The left end, 2 cells away, pays 1. The right end, `distance` cells away, pays 3. A move may fail."""

    def __init__(self, distance=15):
        self.distance, self.horizon = distance, 4 * distance
        self.observation_space = spaces.Discrete(distance + 3)

    def start(self):
        self.cell = 2

    def advance(self, action):
        self.cell += (2 * action - 1) * (self.np_random.random() < 0.9)
        reward = (self.cell == 0) + 3 * (self.cell == self.distance + 2)
        return reward, reward > 0

    def observe(self):
        return int(self.cell)

    def select_action(self):
        return 1


class Advert(Problem):
    """Each of four adverts is clicked with a probability that one of four features gives."""

    observation_space, action_space, horizon = spaces.Box(0, 1, (4,)), spaces.Discrete(4), 8

    def start(self):
        self.features = self.np_random.random(4, np.float32)

    def advance(self, action):
        is_clicked = self.np_random.random() < self.features[action] ** 2
        self.start()
        return is_clicked, False

    def observe(self):
        return self.features

    def select_action(self):
        return int(self.features.argmax())


class Queues(Problem):
    """Serve one of two queues. A waiting job costs 1 in the first, and 3 in the second."""

    observation_space, horizon = spaces.MultiDiscrete([6, 6]), 30

    def start(self):
        self.lengths = [self.sample_index(3), self.sample_index(3)]

    def advance(self, action):
        self.lengths[action] = max(0, self.lengths[action] - 1)
        self.lengths = [min(5, length + (self.np_random.random() < 0.4)) for length in self.lengths]
        return -self.lengths[0] - 3 * self.lengths[1], False

    def observe(self):
        return np.array(self.lengths)

    def select_action(self):
        return int(self.lengths[1] > 0)


# The classes below are for the held-out part.


class Vote(Problem):
    """Three random bits are shown in turn, or their running sum. The last action must name the majority."""

    observation_space = spaces.MultiDiscrete([5, 4])

    def __init__(self, shows_sum=False):
        self.shows_sum = shows_sum

    def start(self):
        self.bits = [self.sample_index(2) for _ in range(3)] + [0, 0]

    def advance(self, action):
        return self.time == 3 and action == self.select_action(), self.time == 3

    def observe(self):
        return np.array(
            [self.time, sum(self.bits[: self.time + 1]) if self.shows_sum else self.bits[self.time]]
        )

    def select_action(self):
        return int(sum(self.bits) > 1)


class Trend(Problem):
    """A position, long or short, earns the change of a price whose drift seldom reverses."""

    horizon = 30

    def __init__(self, shows_drift=False):
        self.observation_space = spaces.Box(-9, 9, (1 + shows_drift,))

    def start(self):
        self.price, self.drift = self.np_random.uniform(-2, 2), 0.2 * self.sample_index(2) - 0.1

    def advance(self, action):
        change = self.drift + self.np_random.normal(0, 0.03)
        self.price, self.drift = self.price + change, self.drift * (1 - 2 * (self.np_random.random() < 0.05))
        return change * (2 * action - 1), False

    def observe(self):
        return np.float32([self.price, self.drift][: self.observation_space.shape[0]])

    def select_action(self):
        return int(self.drift > 0)


class Cannon(Problem):
    """Firing pays 1 after two steps of rest, and otherwise costs 1."""

    observation_space, horizon = spaces.Discrete(3), 18

    def __init__(self, shows_heat=False):
        self.shows_heat = shows_heat

    def start(self):
        self.heat = 0

    def advance(self, action):
        reward, self.heat = action * (-1 if self.heat else 1), 2 if action else max(0, self.heat - 1)
        return reward, False

    def observe(self):
        return self.heat * self.shows_heat

    def select_action(self):
        return int(not self.heat)


class Ladder(Problem):
    """One of four actions climbs a rung, and the others fall to the ground. The top pays 10."""

    action_space, horizon = spaces.Discrete(4), 24

    def __init__(self, height=8, ground_reward=0.0):
        self.height, self.ground_reward = height, ground_reward
        self.observation_space = spaces.Discrete(height + 1)

    def start(self):
        self.rung = 0

    def advance(self, action):
        self.rung = (self.rung + 1) * (action == self.select_action())
        return 10 * (self.rung == self.height) + self.ground_reward * (
            not self.rung
        ), self.rung == self.height

    def observe(self):
        return int(self.rung)

    def select_action(self):
        return self.rung * 3 % 4


class Cellar(Problem):
    """A wine gains value with age, and spoils at random. Action 1 sells it."""

    observation_space = spaces.Discrete(22)

    def start(self):
        pass

    def advance(self, action):
        is_sold = action or self.time == 20
        return is_sold * (1 + 0.15 * self.time), is_sold or self.np_random.random() < 0.01

    def observe(self):
        return self.time

    def select_action(self):
        return 0


class Pump(Problem):
    """A pump's output falls with its random wear. A repair costs 12."""

    observation_space, horizon = spaces.Discrete(10), 50

    def start(self):
        self.wear = 0

    def advance(self, action):
        self.wear = 0 if action else min(9, self.wear + (self.np_random.random() < 0.4))
        return -12 if action else 10 - self.wear + self.np_random.normal(), False

    def observe(self):
        return int(self.wear)

    def select_action(self):
        return int(self.wear > 3)


class Dispatch(Problem):
    """A job goes to one of four servers, and costs that server's random load."""

    action_space, horizon = spaces.Discrete(4), 10

    def __init__(self, level_count=12):
        self.level_count, self.observation_space = level_count, spaces.MultiDiscrete([level_count] * 4)

    def start(self):
        self.loads = (self.level_count * self.np_random.random(4)).astype(int)

    def advance(self, action):
        cost = self.loads[action]
        self.start()
        return -cost, False

    def observe(self):
        return self.loads

    def select_action(self):
        return int(self.loads.argmin())


class Chase(Problem):
    """Move in a plane toward a random target. Each step costs the distance."""

    observation_space, action_space, horizon = spaces.Box(-1, 1, (4,)), spaces.Discrete(4), 12

    def start(self):
        self.points = self.np_random.uniform(-1, 1, 4).astype(np.float32)

    def advance(self, action):
        self.points[action // 2] = min(max(self.points[action // 2] + 0.4 * (action % 2) - 0.2, -1), 1)
        return -abs(self.points[2:] - self.points[:2]).sum(), False

    def observe(self):
        return self.points.copy()

    def select_action(self):
        offset = self.points[2:] - self.points[:2]
        axis = int(abs(offset).argmax())
        return 2 * axis + int(offset[axis] > 0)


class Dice(Problem):
    """Action 1 rolls a die, and a 1 loses the total. Action 0 takes the total."""

    observation_space = spaces.Discrete(37)

    def start(self):
        self.total = 0

    def advance(self, action):
        if not action or self.total > 30:
            return self.total, True
        self.total += (face := 1 + self.sample_index(6))
        return 0, face == 1

    def observe(self):
        return self.total

    def select_action(self):
        return int(self.total < 20)
