"""Learning from logged transitions, and estimating the value of the result. See docs/data.md."""
