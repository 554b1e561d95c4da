"""The rules of the tensor environments: any FiniteMDP, and Gymnasium's classic control and Blackjack."""

import math
from collections import defaultdict
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.envs.tensor_env import TensorEnv
from qtorch.kernels.primitives import Static, Value, clamp, cos, gather, sin, to_float, to_index, where
from qtorch.kernels.random import SAMPLE_RANGE, sample_bits, sample_categorical, sample_normal, sample_uniform
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Actions, Observations
from qtorch.types import EnvRequest, EnvSpec

_PI = math.pi
_MAX_POLE_ANGLE = math.radians(12)
_CARD_PROBABILITIES = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
_OBSERVATION_COUNT = 32 * 11 * 2  # the player's sum, the dealer's card, a usable ace
_BUST, _NATURAL = 0, 22  # the dealer's results, beside 17 to 21
Hand = tuple[int, bool]  # its sum, and whether an ace in it counts as 11


class FiniteDynamics(NamedTuple):
    """Samples from a FiniteMDP.

    Each state-action pair has one record, which a step reads from one or two cache lines: the K cumulative
    probabilities, then 2·next_state + terminated for each outcome, then the K rewards.
    """

    records: Tensor  # int32, [S·A, 3·K]
    float_records: Tensor  # a view of them
    reward_noise: Tensor | None  # [S·A, K]
    outcome_count: Static
    outcome_search_depth: Static
    action_count: Static
    starts: Tensor
    start_cdf: Tensor
    start_search_depth: Static
    start_count: int
    has_single_start: bool
    observations: Tensor | None

    def sample_start(self, counter: Value) -> Value:
        bits = counter & 0 if self.has_single_start else sample_bits(counter, 0)
        index = sample_categorical(self.start_cdf, 0, self.start_count, self.start_search_depth, bits)
        return to_index(gather(self.starts, index))

    def step(self, state: Value, action: Value, counter: Value) -> tuple[Value, Value, Value]:
        pair, count, bits = state * self.action_count + action, self.outcome_count, sample_bits(counter, 1)
        record = 3 * count * pair
        outcome = sample_categorical(self.records, record, count, self.outcome_search_depth, bits)
        successor = to_index(gather(self.records, record + outcome + count))
        reward = gather(self.float_records, record + outcome + 2 * count)
        if self.reward_noise is not None:
            reward = reward + gather(self.reward_noise, pair * count + outcome) * sample_normal(counter, 2)
        return successor >> 1, reward, (successor & 1) == 1

    def observe(self, state: Value) -> Value:
        return state if self.observations is None else gather(self.observations, state)


def _compute_cdf(probabilities: Tensor, relevant: Tensor) -> tuple[Tensor, int]:
    """Return the CDF along the last axis and its search depth; 0 if the `relevant` rows are all uniform."""
    count, totals = probabilities.shape[-1], probabilities.cumsum(-1)
    is_uniform = ((probabilities[relevant] * count - 1).abs() < 1e-9).all()
    cdf = (totals / totals[..., -1:] * SAMPLE_RANGE).round().int()
    return cdf, 0 if is_uniform else (count - 1).bit_length()


def _create_finite_dynamics(mdp: FiniteMDP, device: torch.device) -> FiniteDynamics:
    arrays = (mdp.next_state, mdp.reward, mdp.terminated, mdp.reward_noise)
    stochastic = torch.stack([(x != x[..., :1]).any(-1) for x in arrays if x is not None]).any(0)
    cdf, search_depth = _compute_cdf(mdp.probability, stochastic)
    columns = [cdf, (2 * mdp.next_state + mdp.terminated).int(), mdp.reward.float().view(torch.int32)]
    records = torch.cat(columns, -1).flatten(0, 1).to(device)
    starts = mdp.start.nonzero()[:, 0]
    start_cdf, start_search_depth = _compute_cdf(mdp.start[starts], torch.tensor(True))
    return FiniteDynamics(
        records,
        records.view(torch.float32),
        None if mdp.reward_noise is None else mdp.reward_noise.flatten().float().to(device),
        mdp.outcomes,
        search_depth,
        mdp.actions,
        starts.int().to(device),
        start_cdf.to(device),
        start_search_depth,
        len(starts),
        len(starts) == 1,
        None if mdp.observations is None else mdp.observations.long().contiguous().to(device),
    )


def create_finite_spec(mdp: FiniteMDP, **metadata: Any) -> EnvSpec:
    """`metadata` has fields of EnvSpec; the spaces default to plain indices."""
    dynamics: dict[torch.device, FiniteDynamics] = {}  # functools.cache could not be sent to a worker

    def build(request: EnvRequest) -> TensorEnv:
        if request.device not in dynamics:
            dynamics[request.device] = _create_finite_dynamics(mdp, request.device)
        return TensorEnv(dynamics[request.device], fields["observations"], mdp.actions, request, mdp)

    observation_count = int(mdp.state_observations.max()) + 1
    fields: dict[str, Any] = {
        "name": "FiniteMDP",
        "family": "mdp",
        "time_limit": None,
        "observations": Observations([[]], [0], [observation_count - 1], [True]),
        "actions": Actions([0], [mdp.actions], []),
    } | metadata
    goals = None
    if mdp.goals is not None:
        goals = torch.isin(torch.arange(observation_count), mdp.state_observations[mdp.goals])
    return EnvSpec(build=build, mdp=mdp, goals=goals, **fields)


def _sample_near_zero(radius: float, counter: Value) -> Value:
    """Return four values, uniform in [−radius, radius)."""
    width = 2.0 * radius
    return (
        sample_uniform(counter, 0) * width - radius,
        sample_uniform(counter, 1) * width - radius,
        sample_uniform(counter, 2) * width - radius,
        sample_uniform(counter, 3) * width - radius,
    )


def _integrate(state: Value, derivative: Value, seconds: float) -> Value:
    """Take one Euler step of a state with four components."""
    return (
        state[0] + seconds * derivative[0],
        state[1] + seconds * derivative[1],
        state[2] + seconds * derivative[2],
        state[3] + seconds * derivative[3],
    )


class CartPole(NamedTuple):
    """Barto, Sutton and Anderson 1983. The state is position, velocity, angle and angular velocity."""

    sutton_barto_reward: bool = False

    def sample_start(self, counter: Value) -> Value:
        return _sample_near_zero(0.05, counter)

    def step(self, state: Value, action: Value, counter: Value) -> tuple[Value, Value, Value]:
        gravity, force, pole_mass, total_mass, half_length = 9.8, 10.0, 0.1, 1.1, 0.5
        lever = pole_mass * half_length / total_mass
        _, velocity, angle, angular_velocity = state
        sine, cosine = sin(angle), cos(angle)
        push = (2.0 * to_float(action) - 1.0) * (force / total_mass)
        push = push + lever * angular_velocity * angular_velocity * sine
        inertia = half_length * 4.0 / 3.0 - lever * cosine * cosine
        angular_acceleration = (gravity * sine - cosine * push) / inertia
        acceleration = push - lever * angular_acceleration * cosine
        state = _integrate(state, (velocity, acceleration, angular_velocity, angular_acceleration), 0.02)
        terminated = (abs(state[0]) > 2.4) | (abs(state[2]) > _MAX_POLE_ANGLE)
        reward = where(terminated, -1.0, 0.0) if self.sutton_barto_reward else where(terminated, 1.0, 1.0)
        return state, reward, terminated

    def observe(self, state: Value) -> Value:
        return state


class MountainCar(NamedTuple):
    """Moore 1990. The state is position and velocity."""

    goal_velocity: float = 0.0

    def sample_start(self, counter: Value) -> Value:
        position = sample_uniform(counter, 0) * 0.2 - 0.6
        return position, position - position

    def step(self, state: Value, action: Value, counter: Value) -> tuple[Value, Value, Value]:
        position, velocity = state
        velocity = clamp(velocity + 0.001 * to_float(action - 1) - 0.0025 * cos(3.0 * position), -0.07, 0.07)
        position = clamp(position + velocity, -1.2, 0.6)
        velocity = where((position <= -1.2) & (velocity < 0.0), 0.0, velocity)  # the wall on the left
        terminated = (position >= 0.5) & (velocity >= self.goal_velocity)
        return (position, velocity), where(terminated, -1.0, -1.0), terminated

    def observe(self, state: Value) -> Value:
        return state


def _compute_acrobot_derivative(state: Value, torque: Value) -> Value:
    """Both links have mass, length and inertia 1 and their center at 0.5, which the constants include."""
    upper, joint, upper_velocity, joint_velocity = state
    sine, cosine = sin(joint), cos(joint)
    total_inertia, coupling = cosine + 3.5, cosine * 0.5 + 1.25
    lower_gravity = sin(upper + joint) * 4.9
    coriolis = joint_velocity * (joint_velocity + 2.0 * upper_velocity)
    upper_load = lower_gravity + 14.7 * sin(upper) - 0.5 * coriolis * sine
    ratio = coupling / total_inertia
    joint_load = torque - lower_gravity + ratio * upper_load - 0.5 * upper_velocity * upper_velocity * sine
    joint_acceleration = joint_load / (1.25 - coupling * ratio)
    upper_acceleration = -(upper_load + coupling * joint_acceleration) / total_inertia
    return upper_velocity, joint_velocity, upper_acceleration, joint_acceleration


class Acrobot(NamedTuple):
    """Sutton 1996, by fourth-order Runge-Kutta. The state is two angles and their angular velocities."""

    time_step: float = 0.2

    def sample_start(self, counter: Value) -> Value:
        return _sample_near_zero(0.1, counter)

    def step(self, state: Value, action: Value, counter: Value) -> tuple[Value, Value, Value]:
        seconds, torque = self.time_step, to_float(action - 1)
        first = _compute_acrobot_derivative(state, torque)
        second = _compute_acrobot_derivative(_integrate(state, first, seconds / 2.0), torque)
        third = _compute_acrobot_derivative(_integrate(state, second, seconds / 2.0), torque)
        fourth = _compute_acrobot_derivative(_integrate(state, third, seconds), torque)
        weighted_sum = _integrate(_integrate(first, fourth, 1.0), _integrate(second, third, 1.0), 2.0)
        upper, joint, upper_velocity, joint_velocity = _integrate(state, weighted_sum, seconds / 6.0)
        upper, joint = (upper + _PI) % (2.0 * _PI) - _PI, (joint + _PI) % (2.0 * _PI) - _PI
        upper_velocity = clamp(upper_velocity, -4.0 * _PI, 4.0 * _PI)
        joint_velocity = clamp(joint_velocity, -9.0 * _PI, 9.0 * _PI)
        terminated = cos(upper) + cos(upper + joint) < -1.0
        return (upper, joint, upper_velocity, joint_velocity), where(terminated, 0.0, -1.0), terminated

    def observe(self, state: Value) -> Value:
        upper, joint, upper_velocity, joint_velocity = state
        return cos(upper), sin(upper), cos(joint), sin(joint), upper_velocity, joint_velocity


def _add_card(hand: Hand, card: int) -> Hand:
    low = hand[0] - 10 * hand[1] + card
    soft = (hand[1] or card == 1) and low <= 11
    return low + 10 * soft, soft


def _encode_state(hand: Hand, dealer_card: int) -> int:
    return (hand[0] * 11 + dealer_card) * 2 + hand[1]


@cache
def _compute_dealer_results(hand: Hand, first_card: bool = False) -> dict[int, float]:
    """Return the probability of each result, from this hand on."""
    if hand[0] >= 17:
        return {_BUST if hand[0] > 21 else hand[0]: 1.0}
    results: dict[int, float] = defaultdict(float)
    for card, probability in _CARD_PROBABILITIES.items():
        drawn = _add_card(hand, card)
        outcomes = {_NATURAL: 1.0} if first_card and drawn[0] == 21 else _compute_dealer_results(drawn)
        for result, conditional in outcomes.items():
            results[result] += probability * conditional
    return results


def create_blackjack_mdp(natural: bool, sab: bool) -> FiniteMDP:
    """The deck is infinite, and the dealer stands on 17.

    A natural is observed as a soft 21 but may have another reward, so it has its own states.
    """
    table = {state: [[(1.0, state, 0.0, True)]] * 2 for state in range(_OBSERVATION_COUNT + 10)}
    observations, start = np.arange(len(table)), np.zeros(len(table))
    hands = [(total, False) for total in range(4, 22)] + [(total, True) for total in range(12, 22)]
    for dealer_card, card_probability in _CARD_PROBABILITIES.items():
        natural_state = _OBSERVATION_COUNT + dealer_card - 1
        observations[natural_state] = _encode_state((21, True), dealer_card)
        dealer_results = _compute_dealer_results(_add_card((0, False), dealer_card), True)
        states = {_encode_state(hand, dealer_card): hand for hand in hands} | {natural_state: (21, True)}
        for state, hand in states.items():
            stick: dict[float, float] = defaultdict(float)
            for dealer, probability in dealer_results.items():
                reward = float(np.sign(hand[0] - min(dealer, 21)))
                if state == natural_state and (dealer != _NATURAL if sab else natural and reward == 1):
                    reward = 1.0 if sab else 1.5
                stick[reward] += probability
            drawn = [(p, _add_card(hand, card)) for card, p in _CARD_PROBABILITIES.items()]
            hit = [(p, _encode_state(new, dealer_card), -float(new[0] > 21), new[0] > 21) for p, new in drawn]
            table[state] = [[(p, state, reward, True) for reward, p in stick.items()], hit]
        for first, second in product(_CARD_PROBABILITIES, repeat=2):
            hand = _add_card(_add_card((0, False), first), second)
            state = natural_state if hand[0] == 21 else _encode_state(hand, dealer_card)
            start[state] += card_probability * _CARD_PROBABILITIES[first] * _CARD_PROBABILITIES[second]
    return FiniteMDP.from_table(table, start, observations=observations)
