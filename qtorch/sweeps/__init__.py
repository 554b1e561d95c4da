"""Grids of settings over many seeds."""
