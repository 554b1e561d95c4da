"""The learners. They do not depend on environments, files or the console."""
