"""`qtorch trace`: the table agent on one environment, with its numbers substituted into the formula."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from qtorch.agents.tabular.q_table import format_states
from qtorch.agents.tabular.table_agent import TableAgent
from qtorch.config.schema import parse_settings
from qtorch.errors import UsageError
from qtorch.kernels.discretizer import compute_states
from qtorch.kernels.targets import best_value
from qtorch.training.collector import Collector
from qtorch.training.plan import create_plan
from qtorch.types import EnvRequest

_MAX_SKIPPED_UPDATES = 20_000


def _format_operand(number: float) -> str:
    return f"({number:.5g})" if number < 0 else f"{number:.5g}"


def trace(updates: int = 8, **flags: Any) -> Iterator[str]:
    """Yield the first updates. If none of them changes the table, continue to the first ones that do."""
    if updates < 1:
        raise UsageError(f"--updates must be at least 1, not {updates}")
    fixed = {"num_envs": 1, "exploration": "epsilon-greedy", "backend": "eager"}
    plan = create_plan(parse_settings({"alpha": 0.1} | flags | fixed))
    env_spec, settings = plan.env_spec, plan.settings
    request = EnvRequest(1, 1, settings.max_episode_steps, settings.seed, torch.device("cpu"))
    with closing(env_spec.build(request)) as env:
        collector = Collector(plan, [settings], env, [], None)
        assert isinstance(collector.agent, TableAgent)
        indexer, q = collector.agent.q_function.indexer, collector.agent.q_function.table.values
        previous_q, change_count, skipped_count = q.clone(), 0, 0
        yield f"Q(s,a) = Q(s,a) + alpha * (r + gamma * max Q(s',.) - Q(s,a)), on {env_spec.name}"
        for number in range(1, updates + _MAX_SKIPPED_UPDATES):
            collector.run(1)
            step = env.buffers.copy_transition()
            states = compute_states(indexer, torch.cat([step.observation[0], step.next_observation[0]]))
            state, next_state = states.tolist()
            action, reward = int(step.action), float(step.reward)
            old_value, new_value = float(previous_q[state, action]), float(q[state, action])
            mask = None if step.next_mask is None else step.next_mask[0, 0]
            next_value = 0.0 if step.terminated else float(best_value(previous_q[next_state], mask))
            next_value *= float(step.discount_sign) if next_value else 1
            previous_q[state, action] = new_value
            if number > updates and new_value == old_value:
                skipped_count += 1
                continue
            if skipped_count:
                yield f"\n... {skipped_count:,} updates change nothing ..."
            change_count, skipped_count = change_count + (new_value != old_value), 0
            ending = ", terminated" if step.terminated else ", truncated" if step.done else ""
            label, next_label = format_states(env_spec.observations, settings, states)
            name, old = env_spec.action_labels[action], _format_operand(old_value)
            yield f"\n{number}. state {label}, {name}: reward {reward:g}, state {next_label}{ending}"
            yield (
                f"   Q({label}, {name}) = {old} + {settings.alpha:g} * ({_format_operand(reward)} + "
                f"{settings.gamma:g} * {_format_operand(next_value)} - {old}) = {new_value:.5g}"
            )
            if (number == updates and change_count) or change_count >= updates:
                return
    yield f"\n... {skipped_count:,} updates change nothing; with --initial-q 1 they would."
