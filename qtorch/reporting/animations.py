"""One greedy episode, as the frames of an animation."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import gymnasium
from PIL import Image

from qtorch.config.schema import Settings
from qtorch.evaluation.episode_runner import EpisodeRunner
from qtorch.inference.policy import Policy
from qtorch.reporting.history import Frame
from qtorch.reporting.layouts import StateLayout
from qtorch.reporting.state_images import outline_cells, render_values
from qtorch.types import EnvSpec, StateDict

_MAX_FRAMES = 100
_MAX_PATH_STEPS, _MAX_RENDERED_STEPS = 10_000, 500
_MAX_IMAGE_SIZE = (400, 400)


def _subsample[T](items: Sequence[T]) -> list[T]:
    """Return about _MAX_FRAMES evenly spaced items, including the first and the last."""
    return [*items[: -1 : -(-len(items) // _MAX_FRAMES)], items[-1]]


def record_greedy_path(
    env_spec: EnvSpec,
    settings: Settings,
    policy: Policy,
    layout: StateLayout,
    wrapper_state: StateDict | None = None,
) -> list[int]:
    """Return the display indices that one episode passes through."""
    runner = EpisodeRunner(env_spec, settings, policy.q_function, (1, 1))
    with closing(runner.env):
        step_limit = min(settings.horizon, _MAX_PATH_STEPS)
        return layout.get_indices(
            runner.record_episode(settings.seed, wrapper_state or {}, step_limit)
        ).tolist()


def render_path(layout: StateLayout, frame: Frame, path: list[int]) -> Iterator[Image.Image]:
    image = render_values(layout, frame, title="One greedy episode; the current state is outlined")
    image = image.quantize(254, Image.Quantize.FASTOCTREE)  # once for all frames; the outline has two colors
    return (outline_cells(image, layout, [index]) for index in _subsample(path))


def render_episode(env: gymnasium.Env, settings: Settings, policy: Policy) -> list[Image.Image]:
    """Return the environment's own images. `env` has the render mode "rgb_array"."""

    def render_image() -> Image.Image:
        image = Image.fromarray(env.render())  # type: ignore[arg-type]
        image.thumbnail(_MAX_IMAGE_SIZE, Image.Resampling.BILINEAR)
        return image

    observation, info = env.reset(seed=settings.seed)
    images, stride = [render_image()], 1
    for step in range(1, (step_limit := min(settings.horizon, _MAX_RENDERED_STEPS)) + 1):
        observation, _, terminated, truncated, info = env.step(policy(observation, info.get("action_mask")))
        if terminated or truncated or step == step_limit:
            return [*images, render_image()]
        if step % stride == 0:
            images.append(render_image())
        if len(images) > _MAX_FRAMES:  # the length is unknown in advance, so halve the frame rate as needed
            images, stride = images[::2], 2 * stride
    return images
