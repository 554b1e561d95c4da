"""The dynamics of CartPole, MountainCar and Acrobot, with Gymnasium's constants."""

import math
from typing import NamedTuple

from qtorch.kernels.primitives import Value, clamp, cos, sin, to_float, where
from qtorch.kernels.random import sample_uniform

_PI = math.pi
_MAX_POLE_ANGLE = math.radians(12)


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
