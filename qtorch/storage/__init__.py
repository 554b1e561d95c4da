"""A run's directory and its checkpoint. docs/runs.md has the format."""
