"""Long-horizon multivariate forecasting with a PatchTST-style model in Lightning."""

import clock
import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class SlidingWindows(Dataset):
    def __init__(self, series, lookback, horizon):
        self.series, self.lookback, self.horizon = series, lookback, horizon

    def __len__(self):
        return len(self.series) - self.lookback - self.horizon + 1

    def __getitem__(self, idx):
        split = idx + self.lookback
        return {"past": self.series[idx:split], "future": self.series[split : split + self.horizon]}


class Forecaster(L.LightningModule):
    def __init__(self, lookback, horizon, d_model, patch_len=16, stride=8, lr=5e-4):
        super().__init__()
        self.save_hyperparameters()
        num_patches = (lookback - patch_len) // stride + 1
        self.embed = nn.Linear(patch_len, d_model)
        self.pos = nn.Parameter(0.02 * torch.randn(num_patches, d_model))
        layer = nn.TransformerEncoderLayer(d_model, 8, 2 * d_model, 0.2, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=3)
        self.head = nn.Linear(num_patches * d_model, horizon)

    def forward(self, x):
        batch, _, channels = x.shape
        mean, std = x.mean(1, keepdim=True), x.std(1, keepdim=True) + 1e-5
        x = ((x - mean) / std).permute(0, 2, 1)
        patches = x.unfold(-1, self.hparams.patch_len, self.hparams.stride).flatten(0, 1)
        z = self.encoder(self.embed(patches) + self.pos)
        return self.head(z.reshape(batch, channels, -1)).permute(0, 2, 1) * std + mean

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch["past"]), batch["future"])
        self.log("train_mse", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        total = self.trainer.max_epochs * self.trainer.num_training_batches
        clock.tick(total, warm=total // 5)

    def validation_step(self, batch, batch_idx):
        pred, target = self(batch["past"]), batch["future"]
        metrics = {"val_mse": F.mse_loss(pred, target), "val_mae": F.l1_loss(pred, target)}
        self.log_dict(metrics, batch_size=len(target))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


if __name__ == "__main__":
    L.seed_everything(1)
    torch.set_float32_matmul_precision("high")
    gpu = torch.cuda.is_available()
    length, channels, lookback, horizon = (10_000, 21, 336, 96) if gpu else (300, 3, 32, 8)
    batch_size = 128 if gpu else 16

    hours = np.arange(length)[:, None]
    series = np.sin(2 * np.pi * hours / np.random.uniform(12, 168, channels)) + np.sin(2 * np.pi * hours / 24)
    series = (series + 0.3 * np.random.randn(length, channels)).astype(np.float32)
    cut = int(0.8 * length)
    train_dl = DataLoader(SlidingWindows(series[:cut], lookback, horizon), batch_size, shuffle=True)
    val_dl = DataLoader(SlidingWindows(series[cut:], lookback, horizon), batch_size)

    model = Forecaster(lookback, horizon, d_model=128 if gpu else 16)
    trainer = L.Trainer(
        max_epochs=4, devices=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, train_dl, val_dl)
    print({name: round(value.item(), 4) for name, value in trainer.callback_metrics.items()})
