"""Double DQN in a loop of one's own, from qtorch's environments, network and replay."""

import copy

import torch

import qtorch

torch.manual_seed(0)
env = qtorch.make_vector_env("CartPole-v1", num_envs=32)
online = qtorch.QNetwork(env.observation_space, env.action_count, hidden=(64, 64))
target = copy.deepcopy(online)
replay = qtorch.ReplayBuffer(env.observation_space, env.action_count, 50_000, num_envs=32, n_step=5)
optimizer = torch.optim.Adam(online.parameters(), lr=0.003)

episode_count, mean_lengths = 0, []
for step in range(1, 901):
    with torch.no_grad():
        epsilon = max(0.05, 1 - step / 400)
        action = qtorch.epsilon_greedy(online(env.observation), env.mask, epsilon, torch.rand(1, 32))
    transition = env.step(action)
    replay.add(transition)

    batch = replay.sample(128)
    with torch.no_grad():
        next_action = qtorch.select_greedy_action(online(batch.next_observation), batch.next_mask)
        next_value = qtorch.get_action_value(target(batch.next_observation), next_action)
    value = qtorch.get_action_value(online(batch.observation), batch.action)
    loss = torch.nn.functional.mse_loss(value, batch.reward + batch.discount * next_value)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        target.load_state_dict(online.state_dict())

    episode_count += int(transition.done.sum())
    if step % 300 == 0:
        mean_lengths.append(300 * 32 / max(episode_count, 1))
        print(f"step {32 * step:,}: about {mean_lengths[-1]:.0f} steps in an episode")
        episode_count = 0
env.close()
