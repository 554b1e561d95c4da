"""From Q-values to actions. q and mask: [L, N, A]; epsilon: [L, 1]; uniform: in [0, 1), [L, N]."""

from qtorch.kernels.primitives import Value, exp, maximum, minimum, to_double, to_float, where
from qtorch.kernels.random import LARGEST_UNIFORM
from qtorch.kernels.rows import Row, map_row, reduce_argmax, reduce_max, reduce_sum, sample_weighted_index
from qtorch.kernels.targets import best_value, mask_values


def select_greedy_action(q: Row, mask: Row = None) -> Value:
    """Return the first of the best actions, as a saved policy does."""
    return reduce_argmax(mask_values(q, mask))


def _weigh_candidate(value: Value, allowed: Value, best: Value, explore: Value) -> Value:
    return to_float(allowed & (explore | ~(value < best)))  # NaN values leave every allowed action


def sample_candidate_action(q: Row, mask: Row, explore: Value, uniform: Value) -> Value:
    """Sample uniformly among the allowed actions where `explore` holds, and among the best elsewhere."""
    return sample_weighted_index(map_row(_weigh_candidate, q, mask, (best_value(q, mask), explore)), uniform)


def epsilon_greedy(q: Row, mask: Row, epsilon: Value, roll: Value) -> Value:
    """Return any allowed action with probability ε, otherwise a best one, with ties broken at random.

    `roll` is uniform in [0, 1). It decides whether to explore, and is then rescaled to choose the action.
    """
    explore = roll < epsilon
    uniform = where(explore, roll, roll - epsilon) / where(explore, epsilon, 1.0 - epsilon)
    return sample_candidate_action(q, mask, explore, minimum(uniform, LARGEST_UNIFORM))


def _weigh_value(value: Value, weight: Value) -> Value:
    return where(weight > 0.0, value * weight, 0.0)


def _compute_weighted_mean(q: Row, weights: Row) -> Value:
    return reduce_sum(map_row(_weigh_value, q, weights, ())) / reduce_sum(weights)


def _weigh_uniformly(value: Value, allowed: Value) -> Value:
    return to_float(allowed | (value < value))  # the second operand broadcasts to the shape of the row


def compute_epsilon_greedy_value(q: Row, mask: Row, epsilon: Value) -> Value:
    """Return the expectation of q under the ε-greedy policy: ε·mean + (1 − ε)·max."""
    mean = _compute_weighted_mean(q, map_row(_weigh_uniformly, q, mask, ()))
    return epsilon * mean + (1.0 - epsilon) * best_value(q, mask)


def _get_distance_to_best(value: Value, allowed: Value, best: Value) -> Value:
    return where(allowed, best - value, 0.0)


def compute_value_spread(q: Row, mask: Row) -> Value:
    """Return max Q − min Q over the allowed actions."""
    return reduce_max(map_row(_get_distance_to_best, q, mask, (best_value(q, mask),)))


def _weigh_boltzmann(value: Value, allowed: Value, best: Value, temperature: Value) -> Value:
    exponent = minimum((value - best) / temperature, 0.0)  # 0/0 and NaN values give weight 1
    return where(allowed, to_float(exp(to_double(maximum(exponent, -80.0)))), 0.0)


def sample_boltzmann_action(q: Row, mask: Row, temperature: Value, uniform: Value) -> Value:
    """Sample with probability proportional to exp(Q / temperature)."""
    weights = map_row(_weigh_boltzmann, q, mask, (best_value(q, mask), temperature))
    return sample_weighted_index(weights, uniform)


def compute_boltzmann_value(q: Row, mask: Row, temperature: Value) -> Value:
    """Return the expectation of q under the Boltzmann policy."""
    return _compute_weighted_mean(q, map_row(_weigh_boltzmann, q, mask, (best_value(q, mask), temperature)))
