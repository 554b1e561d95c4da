"""`qtorch play`: one match between the user and a stored policy, in the terminal."""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np

from qtorch.api.loading import load
from qtorch.api.stored_settings import load_stored_env
from qtorch.envs.games import Opponent
from qtorch.envs.gymnasium_env import get_constructor
from qtorch.errors import UsageError
from qtorch.reporting.console import escape_control_characters, print_lines
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.best_response import play_episode


def _format_observation(observation: Any) -> str:
    """Two planes of 0 and 1 are drawn as one board, with X for the first plane and O for the second."""
    if isinstance(observation, Mapping):
        parts = {key: _format_observation(x) for key, x in observation.items() if key != "action_mask"}
        return "\n".join(text if len(parts) == 1 else f"{key}:\n{text}" for key, text in parts.items())
    if getattr(observation, "shape", ())[2:] == (2,) and np.isin(observation, (0, 1)).all():
        return "\n".join(map(" ".join, np.array([*".XO#"])[np.asarray(observation, int) @ [1, 2]]))
    return str(observation)


def _render_text(env: gymnasium.Env) -> str:
    with suppress(NotImplementedError):
        env.unwrapped.render_mode = "ansi"
        if isinstance(text := env.unwrapped.render(), str):
            return text.rstrip()
    return ""


def play(run: str, second: bool = False, learner: int = 0, best: bool = False, **flags: Any) -> None:
    """Read the user's moves from standard input, one on each line."""
    seed = flags.pop("seed", None)
    policy = load(run, learner, best, flags.get("agent"), network=flags.get("network"))
    env_spec, settings = load_stored_env(Checkpoint(run), flags)
    if not env_spec.is_game:
        raise UsageError(f"play needs a run on a two-player game, and {env_spec.name} is not one")
    actions, labels = env_spec.actions, env_spec.action_labels

    def select_reply(observation: Any, mask: Any) -> Any:
        action = policy(observation, mask)
        print_lines(f"The policy plays {labels[actions.values.tolist().index(np.asarray(action).tolist())]}.")
        return action

    def read_move(observation: Any, mask: Any) -> Any:
        allowed = range(actions.size) if mask is None else np.flatnonzero(actions.flatten_mask(mask))
        choices = {labels[index]: int(index) for index in allowed}
        print_lines("", _render_text(game) or _format_observation(observation))
        prompt = escape_control_characters(f"Your move ({', '.join(choices)}): ")
        while (text := input(prompt).strip()) not in choices:
            print_lines(f"{text[:40]!r} is not a legal move.")
        return actions.decode(choices[text])

    with closing(get_constructor(env_spec).factory(settings["max_episode_steps"])) as game:
        env = Opponent(policy.restore_wrappers(game), second, select_reply)
        try:
            total = play_episode(env, read_move, seed)
        except EOFError:
            return print_lines("", "The input ended before the match did.")
        print_lines(_render_text(game), "You win." if total > 0 else "You lose." if total < 0 else "A draw.")
