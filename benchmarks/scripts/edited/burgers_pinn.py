"""Solve the viscous Burgers equation with a physics-informed network."""

import argparse
import math

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def make_net(width):
    return nn.Sequential(
        nn.Linear(2, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 1),
    )


def grad(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def residual(net, x, t, nu):
    u = net(torch.cat([x, t], dim=1))
    u_t = grad(u, t)
    u_x = grad(u, x)
    u_xx = grad(u_x, x)
    return u_t + u * u_x - nu * u_xx


def condition_loss(net):
    x0 = torch.linspace(-1, 1, 96).unsqueeze(1).to(device)
    tb = torch.linspace(0, 1, 64).unsqueeze(1).to(device)
    start = net(torch.cat([x0, torch.zeros_like(x0)], dim=1)) + torch.sin(math.pi * x0)
    left = net(torch.cat([-torch.ones_like(tb), tb], dim=1))
    right = net(torch.cat([torch.ones_like(tb), tb], dim=1))
    return start.pow(2).mean() + 0.5 * (left.pow(2).mean() + right.pow(2).mean())


def train(args):
    torch.manual_seed(args.seed)
    net = make_net(args.width).to(device)
    opt = torch.optim.Adam(net.parameters(), lr=args.lr)
    history = []
    for it in range(args.iters):
        x = (2 * torch.rand(args.points, 1) - 1).to(device).requires_grad_()
        t = torch.rand(args.points, 1).to(device).requires_grad_()
        opt.zero_grad()
        loss = residual(net, x, t, args.nu).pow(2).mean() + 5 * condition_loss(net)
        loss.backward()
        opt.step()
        history.append(loss.item())
        if it % 20 == 0:
            print(f"iter {it:3d}  loss {history[-1]:.5f}")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--iters", type=int, default=80)
    parser.add_argument("--points", type=int, default=512)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--nu", type=float, default=0.1)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    print(f"best loss {min(train(parser.parse_args())):.5f}")
