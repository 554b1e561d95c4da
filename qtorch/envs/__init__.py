"""Batched environments. `tasks.open_task` is the way in."""
