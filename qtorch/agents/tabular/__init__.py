"""Agents that store Q as a table."""
