"""One greedy episode as the frames of an animation, and the GIF writer."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import gymnasium
from PIL import Image
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.evaluation.episode_runner import EpisodeRunner
from qtorch.inference.policy import Policy
from qtorch.storage.run_directory import replace_atomically
from qtorch.types import EnvSpec

MAX_FRAMES = 100
_MAX_PATH_STEPS, _MAX_RENDERED_STEPS = 10_000, 500
_MAX_IMAGE_SIZE = (400, 400)
_LAST_FRAME_MILLISECONDS = 1500


def record_greedy_path(env_spec: EnvSpec, settings: Settings, policy: Policy) -> Tensor:
    """Return the encoded observations of one episode, [T + 1] or [T + 1, D]."""
    runner = EpisodeRunner(env_spec, settings, policy.q_function, (1, 1))
    step_limit = min(settings.horizon, _MAX_PATH_STEPS)
    with closing(runner.env):
        return runner.record_episode(settings.seed, policy.wrapper_state, step_limit)


def render_episode(env: gymnasium.Env, settings: Settings, policy: Policy) -> list[Image.Image]:
    """Return the environment's own images. `env` has the render mode "rgb_array"."""
    observation, info = env.reset(seed=settings.seed)
    images: list[Image.Image] = []
    stride, is_done, step_limit = 1, False, min(settings.horizon, _MAX_RENDERED_STEPS)
    for step in range(step_limit + 1):
        if len(images) == MAX_FRAMES:  # the length is unknown in advance, so halve the frame rate as needed
            images, stride = images[::2], 2 * stride
        if is_done or step % stride == 0:
            images.append(Image.fromarray(env.render()))  # type: ignore[arg-type]
            images[-1].thumbnail(_MAX_IMAGE_SIZE, Image.Resampling.BILINEAR)
        if is_done:
            break
        observation, _, terminated, truncated, info = env.step(policy(observation, info.get("action_mask")))
        is_done = terminated or truncated or step + 1 == step_limit
    return images


def save_animation(images: Iterable[Image.Image], path: Path, frame_milliseconds: int) -> None:
    """Write a looping GIF that pauses on its last frame."""
    first, *others = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in images)
    durations = [frame_milliseconds] * len(others) + [_LAST_FRAME_MILLISECONDS]
    with replace_atomically(path) as partial:
        first.save(partial, save_all=True, append_images=others, duration=durations, loop=0, optimize=False)
