"""Scoring greedy policies, and diagnosing poor runs."""
