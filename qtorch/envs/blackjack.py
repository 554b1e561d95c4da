"""Gymnasium's Blackjack (an infinite deck; the dealer stands on 17) as a finite MDP."""

from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np

from qtorch.mdp.finite_mdp import FiniteMDP

_CARD_PROBABILITIES = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
_OBSERVATION_COUNT = 32 * 11 * 2  # the player's sum, the dealer's card, a usable ace
_BUST, _NATURAL = 0, 22  # the dealer's results, beside 17 to 21
Hand = tuple[int, bool]  # its sum, and whether an ace in it counts as 11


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
    """A natural is observed as a soft 21 but may have another reward, so it has its own states."""

    def compute_payoff(total: int, is_natural: bool, dealer: int) -> float:
        if is_natural and sab and dealer != _NATURAL:
            return 1.0
        result = float(np.sign(total - min(dealer, 21)))
        return 1.5 if is_natural and natural and not sab and result == 1 else result

    def list_outcomes(state: int, hand: Hand, dealer_card: int) -> list[list[tuple]]:
        stick: dict[float, float] = defaultdict(float)
        for dealer, probability in _compute_dealer_results(_add_card((0, False), dealer_card), True).items():
            stick[compute_payoff(hand[0], state >= _OBSERVATION_COUNT, dealer)] += probability
        drawn = [(probability, _add_card(hand, card)) for card, probability in _CARD_PROBABILITIES.items()]
        hit = [(p, _encode_state(new, dealer_card), -float(new[0] > 21), new[0] > 21) for p, new in drawn]
        return [[(probability, state, reward, True) for reward, probability in stick.items()], hit]

    table = {state: [[(1.0, state, 0.0, True)]] * 2 for state in range(_OBSERVATION_COUNT + 10)}
    observations, start = np.arange(len(table)), np.zeros(len(table))
    hands = [(total, False) for total in range(4, 22)] + [(total, True) for total in range(12, 22)]
    for dealer_card, card_probability in _CARD_PROBABILITIES.items():
        for hand in hands:
            state = _encode_state(hand, dealer_card)
            table[state] = list_outcomes(state, hand, dealer_card)
        natural_state = _OBSERVATION_COUNT + dealer_card - 1
        table[natural_state] = list_outcomes(natural_state, (21, True), dealer_card)
        observations[natural_state] = _encode_state((21, True), dealer_card)
        for first, second in product(_CARD_PROBABILITIES, repeat=2):
            hand = _add_card(_add_card((0, False), first), second)
            state = natural_state if hand[0] == 21 else _encode_state(hand, dealer_card)
            start[state] += card_probability * _CARD_PROBABILITIES[first] * _CARD_PROBABILITIES[second]
    return FiniteMDP.from_table(table, start, observations=observations)
