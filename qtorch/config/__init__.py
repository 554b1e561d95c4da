"""Settings: their names, their values as people type them, their defaults and their file."""
