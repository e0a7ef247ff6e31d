"""Regress a property of small molecule-like graphs with a message-passing network and a Trainer class."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

device = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Config:
    width: int = 32
    batch_size: int = 12
    epochs: int = 4
    lr: float = 3e-3
    weight_decay: float = 0.05
    dropout: float = 0.1
    seed: int = 3


class Molecules(Dataset):
    def __init__(self, count):
        self.items = []
        energy = torch.randn(6)
        for _ in range(count):
            n = int(torch.randint(9, 15, ()))
            atoms = torch.randint(6, (n,))
            upper = (torch.rand(n, n) < 0.25).float().triu(1)
            bonds = upper + upper.T
            target = (energy[atoms] * (1 + 0.5 * bonds.sum(1))).mean()
            self.items.append((atoms, bonds, target))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class GraphNet(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embed = nn.Embedding(6, cfg.width)
        self.convs = nn.ModuleList(nn.Linear(cfg.width, cfg.width) for _ in range(2))
        self.norm = nn.LayerNorm(cfg.width)
        self.drop = nn.Dropout(cfg.dropout)
        self.out = nn.Linear(cfg.width, 1)

    def forward(self, atoms, bonds):
        adj = bonds + torch.eye(len(atoms), device=bonds.device)
        scale = torch.diag(adj.sum(1) ** -0.5)
        adj = scale @ adj @ scale
        h = self.embed(atoms)
        for conv in self.convs:
            h = h + torch.relu(adj @ conv(h))
        return self.out(self.drop(self.norm(h.mean(0)))).squeeze(-1)


class Trainer:
    def __init__(self, cfg):
        torch.manual_seed(cfg.seed)
        self.cfg = cfg
        self.loader = DataLoader(Molecules(180), batch_size=cfg.batch_size, shuffle=True, collate_fn=list)
        self.model = GraphNet(cfg).to(device)
        self.optimizer = self.configure_optimizer()
        self.history = []

    def configure_optimizer(self):
        groups = []
        for param in self.model.parameters():
            decay = self.cfg.weight_decay if param.ndim > 1 else 0.0
            groups.append({"params": [param], "weight_decay": decay})
        return torch.optim.AdamW(groups, lr=self.cfg.lr)

    def compute_loss(self, batch):
        loss = 0
        for atoms, bonds, target in batch:
            pred = self.model(atoms.to(device), bonds.to(device))
            loss = loss + (pred - target.to(device)) ** 2
        return loss / len(batch)

    def fit(self):
        self.model.train()
        for epoch in range(self.cfg.epochs):
            for batch in self.loader:
                loss = self.compute_loss(batch)
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.history.append(loss.item())
            recent = self.history[-len(self.loader) :]
            print(f"epoch {epoch}: mse {sum(recent) / len(recent):.4f}")


if __name__ == "__main__":
    Trainer(Config()).fit()
