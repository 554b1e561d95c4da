"""Environments as batches of L × N. `loading.load_env` is the entry point."""
