"""Teach an actor-critic agent to steer a drifting probe to its dock."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

device = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Config:
    updates: int = 50
    envs: int = 32
    horizon: int = 12
    gamma: float = 0.97
    lam: float = 0.9
    entropy: float = 0.01
    max_norm: float = 0.5
    lr: float = 1e-3


class Docking:
    """A batch of probes, each of which starts again when it docks or drifts off."""

    def __init__(self, n):
        self.thrust = torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], device=device)
        self.state = self.fresh(n)

    def fresh(self, n):
        return (torch.rand(n, 4) * 2 - 1).to(device)

    def step(self, action):
        velocity = 0.9 * self.state[:, 2:] + 0.3 * self.thrust[action]
        position = self.state[:, :2] + 0.15 * velocity
        distance = position.norm(dim=1)
        docked, lost = distance < 0.2, distance > 1.6
        reward = -0.1 * distance + 1.0 * docked - 1.0 * lost
        done = docked | lost
        moved = torch.cat([position, velocity], dim=1)
        self.state = torch.where(done[:, None], self.fresh(len(action)), moved)
        return reward, done


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.actor = nn.Linear(64, 5)
        self.critic = nn.Linear(64, 1)

    def forward(self, state):
        hidden = self.body(state)
        return Categorical(logits=self.actor(hidden)), self.critic(hidden).squeeze(-1)


class Trainer:
    def __init__(self, cfg):
        self.cfg = cfg
        self.net = ActorCritic().to(device)
        self.env = Docking(cfg.envs)
        self.opt = torch.optim.RMSprop(self.net.parameters(), lr=cfg.lr, eps=1e-5)

    def rollout(self):
        rows = []
        for _ in range(self.cfg.horizon):
            policy, value = self.net(self.env.state)
            action = policy.sample()
            reward, done = self.env.step(action)
            rows.append((policy.log_prob(action), policy.entropy(), value, reward, done))
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    @torch.no_grad()
    def advantages(self, values, rewards, dones):
        cfg = self.cfg
        _, last = self.net(self.env.state)
        out = torch.zeros_like(rewards)
        for e in range(cfg.envs):
            running, following = 0.0, last[e].item()
            for t in reversed(range(cfg.horizon)):
                if dones[t, e]:
                    running, following = 0.0, 0.0
                delta = rewards[t, e].item() + cfg.gamma * following - values[t, e].item()
                running = delta + cfg.gamma * cfg.lam * running
                out[t, e] = running
                following = values[t, e].item()
        return out

    def update(self):
        log_probs, entropies, values, rewards, dones = self.rollout()
        advantages = self.advantages(values, rewards, dones)
        returns = advantages + values.detach()
        loss = -(log_probs * advantages).mean() + 0.5 * F.mse_loss(values, returns)
        loss = loss - self.cfg.entropy * entropies.mean()
        self.opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), self.cfg.max_norm)
        self.opt.step()
        return rewards.mean().item()

    def fit(self):
        for n in range(1, self.cfg.updates + 1):
            reward = self.update()
            if n % 10 == 0:
                print(f"update {n}: mean reward {reward:+.4f}")


if __name__ == "__main__":
    torch.manual_seed(3)
    Trainer(Config()).fit()
