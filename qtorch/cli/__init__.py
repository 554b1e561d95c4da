"""The `qtorch` command. Parsing imports no torch, so that --help and flag errors are instant."""
