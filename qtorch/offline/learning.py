"""Fitting a policy to a log, with the agents' own update rules.

F fits run at once: one for each half of the log, if it is large enough, and a last one for all its rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.definition import AgentFactory
from qtorch.agents.dqn.learner import DqnLearner
from qtorch.agents.dqn.loss import get_built_in_loss
from qtorch.agents.dqn.networks import QNetwork
from qtorch.agents.tabular.model_based import demote_untried_actions
from qtorch.agents.tabular.q_table import create_indexer
from qtorch.agents.tabular.table_agent import TableAgent
from qtorch.errors import UsageError
from qtorch.inference.policy import create_inference_setup, tabulate_q_function
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.discretizer import compute_states
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.updates import compute_step_size
from qtorch.logs.dataset import Dataset
from qtorch.offline import episodes
from qtorch.offline.comparison import Learners, compare_with_behavior, describe_log
from qtorch.offline.pessimism import solve_log
from qtorch.offline.source_run import add_source_values
from qtorch.spaces import Observations
from qtorch.types import Loss, NetworkFunction, Setup, StateDict, Transition, TransitionBatch

_CQL_WEIGHT = 0.3
_IMITATION_LEVEL = 30.0  # with this much pessimism, a network's softmax imitates the behavior
_DEFAULT_LEVELS = [_IMITATION_LEVEL, 0.3, 0.01]
_TABLE_SAMPLES_PER_PAIR, _MIN_TABLE_BATCH_SIZE, _MAX_TABLE_BATCH_SIZE = 4, 256, 2**16
type Sampler = Callable[[Tensor], Transition]  # from uniform random numbers, [L, B]
type Update = Callable[[Transition, Tensor, bool], Tensor | None]  # like `DqnLearner.update`


def _create_sampler(log: Dataset, row_weights: np.ndarray) -> Sampler:
    """row_weights: [F, N]. Each fit has L / F consecutive learners."""
    totals = torch.from_numpy(np.cumsum(row_weights * log.is_transition, 1, float))
    arrays = log.observation, log.action.astype(np.int64), log.reward.astype(np.float32), log.next_observation
    fields = *arrays, log.terminated, log.terminated, log.next_allowed_actions

    def sample(uniform: Tensor) -> Transition:
        rows = torch.searchsorted(totals, uniform.view(len(totals), -1) * totals[:, -1:], right=True)
        batch: Any = (x if x is None else torch.from_numpy(x)[rows.view_as(uniform)] for x in fields)
        return Transition(*batch)

    return sample


class LogLearner:
    """Each `_fit_` method returns the Q-functions of the F fits, and the weights of their L learners."""

    def __init__(self, factory: AgentFactory, on_progress: Callable[[int, float], None]) -> None:
        """`on_progress` receives the number of updates and the completed fraction."""
        self._factory, self._settings, self._on_progress = factory, factory.settings, on_progress
        self._td_errors: dict[int, list[float]] = {}  # each learner's mean, by update count
        self.masks: Tensor | None = None  # [S, A]

    def learn(self, dataset: Dataset) -> None:
        """Set the policy's `weights`, each [1, ...], its `masks`, and `result`, for result.json."""
        settings, objective = self._settings, episodes.create_objective(dataset, self._settings)
        log = episodes.summarize_log(dataset) if settings.memory else dataset
        training_log, objective = episodes.resolve_time_limit(log, objective)
        sample = episodes.draw_sample(dataset, objective, settings)
        self.result, row_sets = (
            describe_log(dataset, settings, sample),
            episodes.split_rows(training_log, sample),
        )
        levels = _DEFAULT_LEVELS if settings.pessimism is None else [_IMITATION_LEVEL, settings.pessimism]
        if log.observations.finite or settings.agent != "mlp":
            (learners, weights), levels = self._fit_finite(training_log, row_sets), levels[1:]
        else:
            learners, weights = self._fit_continuous(training_log, row_sets, levels)
        best = min(1, len(levels) - 1)
        if len(row_sets) > 1:
            candidates = list(range(len(levels))) if settings.pessimism is None else [best]
            best, comparison = compare_with_behavior(log, objective, sample, learners, candidates)
            self.result["diagnosis"] |= comparison.pop("diagnosis")
            self.result = {"coverage": comparison["held_out_support"]} | self.result | comparison
        self.result |= {"pessimism": levels[best]} if settings.pessimism is None else {}
        self._learner = best - len(levels)
        self.weights = {name: tensor[self._learner, None].clone() for name, tensor in weights.items()}

    def list_scalars(self) -> dict[int, dict[str, float]]:
        """Return the values for TensorBoard, by update count and tag."""
        scalars = {count: {"learning/td_error": x[self._learner]} for count, x in self._td_errors.items()}
        result, final = self.result, scalars.setdefault(self._settings.steps or 0, {})
        final |= {f"data/{key}": result[key] for key in ("coverage", "held_out_support") if key in result}
        for name, key in (
            (("policy", "estimated"), ("behavior", "behavior")) if "improvement" in result else ()
        ):
            tags = (f"estimate/{name}_value{suffix}" for suffix in ("", "_low", "_high"))
            final |= zip(tags, (result[f"{key}_value"], *result[f"{key}_interval"]), strict=True)
        return scalars

    def _run_updates(self, setup: Setup, sample: Sampler, batch_size: int, update: Update) -> None:
        settings, step_count, device = setup.settings, setup.settings.steps or 0, setup.device
        alphas = torch.tensor([settings.alpha, np.nan if settings.alpha_end is None else settings.alpha_end])
        step_sizes = compute_step_size(alphas[0], alphas[1], torch.arange(step_count) / step_count).to(device)
        random_buffer = torch.empty(setup.learners, batch_size, dtype=torch.float64, device=device)
        for count, alpha in enumerate(step_sizes[:, None, None].repeat(1, setup.learners, 1), 1):
            uniform = random_buffer.uniform_(generator=setup.dice.generator)
            step = Transition._make(x.to(device) if torch.is_tensor(x) else x for x in sample(uniform.cpu()))
            is_logged = count % max(1, step_count // settings.logs) == 0 or count == step_count
            if (td_errors := update(step, alpha, is_logged)) is not None and is_logged:
                if not td_errors.isfinite().all():
                    raise UsageError(f"the values diverged at update {count:,}; lower --alpha")
                self._td_errors[count] = td_errors.abs().mean(1).tolist()
                self._on_progress(count, count / step_count)

    def _train_network(self, sample: Sampler, learner_count: int, loss: Loss | None = None) -> QNetwork:
        setup = create_inference_setup(self._factory, learner_count, self._settings.device)
        learner = DqnLearner(replace(setup, backend=create_backend(setup.settings)), loss)

        def update(step: Transition, alpha: Tensor, needs_errors: bool) -> Tensor | None:
            discount = setup.gamma * ~step.terminated
            batch = TransitionBatch(*step[:3], discount, step.next_observation, step.next_mask)
            return learner.update(batch, alpha, needs_errors)

        self._run_updates(setup, sample, self._settings.batch_size, update)
        return learner.online

    def _train_table(self, sample: Sampler, learner_count: int, states: Observations) -> Tensor:
        batch_size = _TABLE_SAMPLES_PER_PAIR * self.result["logged_pairs"]
        batch_size = min(max(batch_size, _MIN_TABLE_BATCH_SIZE), _MAX_TABLE_BATCH_SIZE)
        settings = replace(self._settings, num_envs=batch_size, centering=True, init=None)
        factory = replace(self._factory, settings=settings, observations=states)
        agent = TableAgent(setup := create_inference_setup(factory, learner_count))

        def update(step: Transition, alpha: Tensor, needs_errors: bool) -> Tensor:
            agent.learn(step, alpha, torch.zeros_like(alpha))
            return agent.td_errors

        self._run_updates(setup, sample, batch_size, update)
        return agent.q_values(torch.arange(states.size).repeat(learner_count, 1))

    def _fit_finite(self, log: Dataset, row_sets: np.ndarray) -> tuple[Learners, StateDict]:
        """Every agent solves the pessimistic model of the states, or of their bins. row_sets: [F, N]."""
        indexer = create_indexer(create_inference_setup(self._factory, 1))
        space: Any = Observations([[]], [0], [indexer.state_count - 1], [True])
        arrays = {"observation": log.observation, "next_observation": log.next_observation}
        changes: Any = {
            key: compute_states(indexer, torch.from_numpy(x)).numpy() for key, x in arrays.items()
        }
        log, fits = replace(log, observations=space, **changes), torch.arange(len(row_sets))[:, None]
        coverage = None
        if (source_q := self._factory.source_q) is not None:
            coverage = solve_log(log, row_sets[-1], self._settings).coverage  # of the logged rows alone
            log, row_sets = add_source_values(log, row_sets, source_q.numpy(), self._settings.gamma)
        *tables, coverages = zip(*(solve_log(log, rows, self._settings) for rows in row_sets), strict=True)
        counts, masks, rewards, logged_rewards, q = (torch.from_numpy(np.stack(each)) for each in tables)
        self.result |= coverage or coverages[-1]
        q, is_known, weights = q[:, :-1].float(), counts.any(2), None
        if self._settings.agent != "model":
            row_weights = (masks / counts.clamp(min=1)).numpy()[:, log.observation, log.action]
            sample_log = _create_sampler(log, row_sets * row_weights)

            def sample(uniform: Tensor) -> Transition:
                step = sample_log(uniform)
                ends = step.terminated | ~is_known[fits, step.next_observation]
                state, successor = step.observation.long(), step.next_observation.long() * ~ends
                reward = rewards[fits, state, step.action].float()
                if self._settings.agent == "mlp":  # its normalization needs the rows' own spread of rewards
                    reward += step.reward - logged_rewards[fits, state, step.action].float()
                return Transition(state, step.action, reward, successor, ends, ends, masks[fits, successor])

            if self._settings.agent == "table":
                q = self._train_table(sample, len(fits), space).where(is_known[:, :-1, None], q)
            else:
                network, all_states = self._train_network(sample, len(fits)), torch.arange(space.size)
                q = tabulate_q_function(network, all_states.to(self._settings.device), len(fits)).cpu()
                weights = network.get_weights()
        q = torch.stack(list(map(demote_untried_actions, q, masks[:, :-1])))
        self.masks = masks[-1, :-1].clone() if self._factory.observations.finite else None
        return lambda fit, x: q[fit, None][:, compute_states(indexer, x)], weights or {"q": q}

    def _fit_continuous(
        self, log: Dataset, row_sets: np.ndarray, levels: Sequence[float]
    ) -> tuple[Learners, StateDict]:
        """Run discrete CQL (Kumar et al. 2020), with a learner for each fit and each level of pessimism.

        Its loss pushes down the actions that the log does not take: logsumexp Q(s,·) − Q(s,a), with Q
        measured in the rewards' standard deviations.
        """
        unit = float(log.reward.std() if np.ptp(log.reward) else abs(log.reward[0])) or 1.0
        device, learners = self._settings.device, torch.arange(len(row_sets) * len(levels))
        weights = 2 * _CQL_WEIGHT * unit**2 * torch.tensor([*levels] * len(row_sets), device=device)[:, None]
        compute_td_loss = self._factory.code.get("loss") or get_built_in_loss(self._settings)

        def compute_loss(batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction) -> Tensor:
            log_policy = get_action_value((online(batch.observation) / unit).log_softmax(-1), batch.action)
            return compute_td_loss(batch, online, target) - weights * log_policy

        def compute_q_values(fit: int, observations: Tensor) -> Tensor:
            selected = learners.split(len(levels))[fit]
            return tabulate_q_function(network, observations.to(device), len(learners), selected).cpu() / unit

        network = self._train_network(_create_sampler(log, row_sets), len(learners), compute_loss)
        return compute_q_values, network.get_weights()
