"""Logged transitions: reading files and tables, and encoding their states and actions."""
