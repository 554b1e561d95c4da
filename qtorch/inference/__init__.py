"""Trained policies."""
