import numpy as np
import pytest

from qtorch.sweeps.results import (
    compute_bootstrap_interval,
    compute_interquartile_mean,
    compute_margin_of_error,
)


def test_interquartile_mean_ignores_the_outer_quarters():
    assert compute_interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 6, -100])) == 3.5


def test_intervals_of_normal_scores_match_the_standard_error():
    scores = np.random.default_rng(1).normal(size=400)
    margin = 1.96 * scores.std(ddof=1) / 20
    expected = (scores.mean() - margin, scores.mean() + margin)
    assert compute_bootstrap_interval(scores) == pytest.approx(expected, abs=0.01)
    assert compute_margin_of_error(scores.std(), 400) == pytest.approx(margin, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1, -1e12])
def test_interval_of_many_skewed_scores_matches_the_exact_bootstrap_distribution(scale):
    # A resample of 50,000 scores, of which 20 are nonzero, has a binomial count of nonzero scores.
    scores = np.where(np.arange(50_000) < 20, scale, 0.0)
    counts = np.array(compute_bootstrap_interval(scores)) * 50_000 / scale
    assert sorted(counts) == pytest.approx([12, 29], abs=0.5)  # its 2.5th and 97.5th percentiles


def test_interval_of_constant_scores_is_a_point_and_of_one_score_is_nan():
    assert compute_bootstrap_interval(np.full(5000, 2.0)) == (2, 2)
    assert np.isnan(compute_bootstrap_interval(np.ones(1))).all()
