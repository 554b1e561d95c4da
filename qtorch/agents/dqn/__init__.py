"""The `mlp` agent: DQN as modules, a loss function, autograd and an optimizer. Start with loss.py."""
