"""Click-through rate prediction with a Deep & Cross network on Criteo-shaped data."""

import logging
from dataclasses import dataclass

import clock
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset, random_split

logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
log = logging.getLogger("ctr")


@dataclass
class Config:
    device: str = "cuda"
    vocab_sizes: tuple = (200_000,) * 4 + (10_000,) * 10 + (100,) * 12
    embed_dim: int = 16
    hidden: int = 1024
    batch_size: int = 2048
    rows: int = 600_000
    epochs: int = 2
    workers: int = 4


class DeepCross(nn.Module):
    def __init__(self, cfg: Config):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, cfg.embed_dim) for n in cfg.vocab_sizes)
        dim = 13 + cfg.embed_dim * len(cfg.vocab_sizes)
        self.cross = nn.ModuleList(nn.Linear(dim, dim) for _ in range(3))
        layers = []
        for width in (dim, cfg.hidden, cfg.hidden):
            layers += [nn.Linear(width, cfg.hidden), nn.BatchNorm1d(cfg.hidden), nn.ReLU(), nn.Dropout(0.1)]
        self.deep = nn.Sequential(*layers)
        self.out = nn.Linear(dim + cfg.hidden, 1)

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        fields = [emb(sparse[:, i]) for i, emb in enumerate(self.embeddings)]
        x = x0 = torch.cat([torch.log1p(dense), *fields], dim=1)
        for layer in self.cross:
            x = x0 * layer(x) + x
        return self.out(torch.cat([x, self.deep(x0)], dim=1)).squeeze(1)


class Trainer:
    def __init__(self, cfg: Config, train_set, val_set):
        self.cfg = cfg
        self.model = DeepCross(cfg).to(cfg.device)
        self.criterion = nn.BCEWithLogitsLoss()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3, weight_decay=1e-6)
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=1)
        self.train_loader = DataLoader(train_set, cfg.batch_size, shuffle=True, num_workers=cfg.workers)
        self.val_loader = DataLoader(val_set, cfg.batch_size, num_workers=cfg.workers)

    def compute_loss(self, batch) -> torch.Tensor:
        dense, sparse, label = (t.to(self.cfg.device) for t in batch)
        return self.criterion(self.model(dense, sparse), label)

    @torch.no_grad()
    def evaluate(self) -> float:
        self.model.eval()
        return sum(self.compute_loss(batch).item() for batch in self.val_loader) / len(self.val_loader)

    def fit(self) -> None:
        total = self.cfg.epochs * len(self.train_loader)
        for epoch in range(self.cfg.epochs):
            self.model.train()
            for step, batch in enumerate(self.train_loader):
                self.optimizer.zero_grad()
                loss = self.compute_loss(batch)
                loss.backward()
                self.optimizer.step()
                if step % 100 == 0:
                    log.info("epoch %d step %d loss %.4f", epoch, step, loss.item())
                clock.tick(total, warm=total // 5)
            val_loss = self.evaluate()
            self.scheduler.step(val_loss)
            log.info("epoch %d val logloss %.4f", epoch, val_loss)


if __name__ == "__main__":
    torch.manual_seed(2024)
    cfg = Config() if torch.cuda.is_available() else Config("cpu", (50,) * 26, 4, 32, 64, 1280, workers=0)
    dense = torch.empty(cfg.rows, 13).exponential_(0.5)
    sparse = torch.stack([(torch.rand(cfg.rows) ** 3 * (n - 1)).long() for n in cfg.vocab_sizes], dim=1)
    clicks = torch.bernoulli(torch.sigmoid(0.5 * (dense[:, 0] - dense[:, 1]) - sparse[:, -1] % 3))
    Trainer(cfg, *random_split(TensorDataset(dense, sparse, clicks), [0.95, 0.05])).fit()
