"""A custom agent, trained by qtorch's loop, then used in a plain Gymnasium loop."""

import gymnasium
import torch

import qtorch


class AveragingAgent:
    """Q-learning whose step size is 1/√n, for a pair that has been tried n times."""

    def __init__(self, setup):
        self.setup = setup
        self.q = torch.zeros(setup.learners, setup.observations.size, setup.actions, device=setup.device)
        self.visit_counts = torch.zeros_like(self.q)
        self.learner = torch.arange(setup.learners, device=setup.device)[:, None]

    def q_values(self, observation):
        return self.q[self.learner, observation]

    def act(self, observation, mask, epsilon):
        uniform = self.setup.dice.roll(*observation.shape[:2])
        return qtorch.epsilon_greedy(self.q_values(observation), mask, epsilon, uniform)

    def learn(self, step, alpha, epsilon):
        cell = (self.learner, step.observation, step.action)
        next_value = qtorch.best_value(self.q_values(step.next_observation), step.next_mask)
        gamma = self.setup.gamma * step.discount_sign  # negative where a game's other player moves next
        error = qtorch.td_target(step.reward, next_value, step.terminated, gamma) - self.q[cell]
        active = (alpha > 0).float().expand_as(error)  # a learner that has finished gets alpha 0
        self.visit_counts.index_put_(cell, active, accumulate=True)
        self.q.index_put_(cell, active * error / self.visit_counts[cell].clamp(min=1).sqrt(), accumulate=True)
        return error

    def weights(self):
        return {"q": self.q}

    def state_dict(self):
        return {"visit_counts": self.visit_counts}

    def load_state_dict(self, state):
        self.visit_counts = state["visit_counts"]


run = qtorch.train(agent=AveragingAgent, env="Taxi-v4", steps=200_000, num_envs=32)
policy = qtorch.load(run, agent=AveragingAgent)

env = gymnasium.make("Taxi-v4")
(observation, info), total, done = env.reset(seed=0), 0, False
while not done:
    observation, reward, terminated, truncated, info = env.step(policy(observation))
    total, done = total + reward, terminated or truncated
print(f"exact return {run.result['exact_return']:.2f}; one Gymnasium episode returned {total}")
