"""PPO in CleanRL's style: a rollout in eight NumPy environments, then minibatch updates."""

import clock
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

device = "cuda" if torch.cuda.is_available() else "cpu"
envs, horizon, iterations = (8, 256, 8) if device == "cuda" else (8, 128, 8)
torch.manual_seed(0)
state = np.random.default_rng(0).uniform(-0.05, 0.05, (envs, 4)).astype(np.float32)


def env_step(action):
    """A linearized cart-pole."""
    force = np.where(action == 1, 10.0, -10.0)
    state[:] += 0.02 * np.stack(
        [state[:, 1], force - 0.7 * state[:, 2], state[:, 3], 15.8 * state[:, 2] - 1.46 * force], 1
    )
    done = (np.abs(state[:, 0]) > 2.4) | (np.abs(state[:, 2]) > 0.21)
    state[done] = 0.01
    return state.copy(), np.ones(envs, np.float32), done.astype(np.float32)


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    ).to(device)


actor, critic = mlp(2), mlp(1)
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, lr=2.5e-4)
obs = torch.zeros(horizon, envs, 4, device=device)
actions, logprobs, rewards, dones, values = (torch.zeros(horizon, envs, device=device) for _ in range(5))
next_obs = torch.tensor(state, device=device)

for iteration in range(iterations):
    for t in range(horizon):
        obs[t] = next_obs
        with torch.no_grad():
            policy = Categorical(logits=actor(next_obs))
            action = policy.sample()
            actions[t], logprobs[t], values[t] = action, policy.log_prob(action), critic(next_obs).flatten()
        observation, reward, done = env_step(action.cpu().numpy())
        rewards[t], dones[t] = torch.tensor(reward).to(device), torch.tensor(done).to(device)
        next_obs = torch.tensor(observation).to(device)

    with torch.no_grad():
        advantages, last, next_value = torch.zeros_like(rewards), 0, critic(next_obs).flatten()
        for t in reversed(range(horizon)):
            delta = rewards[t] + 0.99 * next_value * (1 - dones[t]) - values[t]
            advantages[t] = last = delta + 0.99 * 0.95 * (1 - dones[t]) * last
            next_value = values[t]
        returns = advantages + values

    for epoch in range(4):
        for chosen in torch.randperm(horizon * envs, device=device).chunk(4):
            o, advantage = obs.flatten(0, 1)[chosen], advantages.flatten()[chosen]
            policy = Categorical(logits=actor(o))
            ratio = (policy.log_prob(actions.flatten()[chosen]) - logprobs.flatten()[chosen]).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            loss = (
                torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
                - 0.01 * policy.entropy().mean()
            )
            loss = loss + 0.25 * ((critic(o).flatten() - returns.flatten()[chosen]) ** 2).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
    clock.tick(iterations, warm=2)
print(f"answer {dones.sum().item():.0f} episodes")
