"""The training loop, its schedules and its statistics."""
