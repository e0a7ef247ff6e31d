"""A physics-informed network for Burgers' equation, in fp32."""

import math

import clock
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
points, epochs = (10000, 150) if device == "cuda" else (200, 20)

torch.manual_seed(0)
blocks = [nn.Linear(2, 64), nn.Tanh()]
for _ in range(5):
    blocks += [nn.Linear(64, 64), nn.Tanh()]
net = nn.Sequential(*blocks, nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)

x = (torch.rand(points, 1, device=device) * 2 - 1).requires_grad_()
t = torch.rand(points, 1, device=device).requires_grad_()
x0 = torch.rand(256, 1, device=device) * 2 - 1
tb = torch.rand(256, 1, device=device)


def grad(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


history = []
for epoch in range(epochs):
    optimizer.zero_grad()
    u = net(torch.cat([x, t], 1))
    u_x = grad(u, x)
    residual = grad(u, t) + u * u_x - 0.01 / math.pi * grad(u_x, x)
    initial = net(torch.cat([x0, torch.zeros_like(x0)], 1)) + torch.sin(math.pi * x0)
    left = net(torch.cat([-torch.ones_like(tb), tb], 1))
    right = net(torch.cat([torch.ones_like(tb), tb], 1))
    loss = (residual**2).mean() + (initial**2).mean() + (left**2).mean() + (right**2).mean()
    loss.backward()
    optimizer.step()
    history.append(loss.item())
    clock.tick(epochs, warm=10)
print(f"answer {history[-1]:.3f}")
