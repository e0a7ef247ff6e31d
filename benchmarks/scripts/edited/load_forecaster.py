"""Forecast hourly electricity load with a GRU, trained by truncated backpropagation through time."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--bptt", type=int, default=24)
parser.add_argument("--hidden", type=int, default=32)
parser.add_argument("--lr", type=float, default=0.2)
parser.add_argument("--clip", type=float, default=0.25)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def make_load(hours, meters):
    rng = np.random.default_rng(7)
    t = np.arange(hours)[:, None]
    daily = np.sin(2 * np.pi * t / 24 + rng.uniform(0, 6, meters))
    weekly = np.sin(2 * np.pi * t / 168 + rng.uniform(0, 6, meters))
    load = rng.uniform(0.5, 1.5, meters) * daily + 0.5 * weekly + 0.2 * rng.standard_normal((hours, meters))
    return torch.from_numpy(load).float().unsqueeze(-1)


class Forecaster(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.rnn = nn.GRUCell(1, hidden)
        self.head = nn.Linear(hidden, 1)

    def forward(self, x, h):
        outputs = []
        for t in range(x.size(0)):
            h = self.rnn(x[t], h)
            outputs.append(self.head(h))
        return torch.stack(outputs), h


def train_epoch(model, optimizer, series):
    h = torch.zeros(series.size(1), args.hidden, device=device)
    losses = []
    for i in range(0, series.size(0) - 1, args.bptt):
        x = series[i : i + args.bptt].to(device)
        y = series[i + 1 : i + 1 + args.bptt].to(device)
        optimizer.zero_grad()
        pred, h = model(x, h.detach())
        loss = F.smooth_l1_loss(pred, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        losses.append(loss.item())
    return np.mean(losses)


def main():
    torch.manual_seed(7)
    series = make_load(8 * args.bptt + 1, 16)
    model = Forecaster(args.hidden).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)
    for epoch in range(1, args.epochs + 1):
        loss = train_epoch(model, optimizer, series)
        scheduler.step()
        print(f"| epoch {epoch} | lr {scheduler.get_last_lr()[0]:.4f} | loss {loss:.5f}")


if __name__ == "__main__":
    main()
