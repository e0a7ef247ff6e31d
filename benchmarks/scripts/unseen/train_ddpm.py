"""Train a small denoising diffusion U-Net with mixed precision and an EMA of the weights."""

import argparse
import copy

import clock
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ResBlock(nn.Module):
    def __init__(self, cin, cout, tdim=128):
        super().__init__()
        self.conv1 = nn.Sequential(nn.GroupNorm(8, cin), nn.SiLU(), nn.Conv2d(cin, cout, 3, padding=1))
        self.conv2 = nn.Sequential(nn.GroupNorm(8, cout), nn.SiLU(), nn.Conv2d(cout, cout, 3, padding=1))
        self.time = nn.Linear(tdim, cout)
        self.skip = nn.Conv2d(cin, cout, 1) if cin != cout else nn.Identity()

    def forward(self, x, emb):
        return self.conv2(self.conv1(x) + self.time(emb)[:, :, None, None]) + self.skip(x)


class UNet(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.time_mlp = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU())
        self.stem = nn.Conv2d(3, c, 3, padding=1)
        self.down = nn.ModuleList([ResBlock(c, c), ResBlock(c, 2 * c), ResBlock(2 * c, 4 * c)])
        self.mid = ResBlock(4 * c, 4 * c)
        self.up = nn.ModuleList([ResBlock(8 * c, 2 * c), ResBlock(4 * c, c), ResBlock(2 * c, c)])
        self.head = nn.Sequential(nn.GroupNorm(8, c), nn.SiLU(), nn.Conv2d(c, 3, 3, padding=1))

    def forward(self, x, t):
        angles = t[:, None] * 10000 ** (-torch.arange(32, device=t.device) / 32)
        emb = self.time_mlp(torch.cat([angles.sin(), angles.cos()], dim=-1))
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(block(x, emb))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.mid(x, emb)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1), emb)
        return self.head(x)


def main():
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=128 if cuda else 4)
    parser.add_argument("--image-size", type=int, default=64 if cuda else 16)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if cuda else "cpu"
    images = torch.rand(4096 if cuda else 40, 3, 8, 8) * 2 - 1
    images = F.interpolate(images, size=args.image_size, mode="bilinear")
    loader = DataLoader(TensorDataset(images), args.batch_size, shuffle=True, pin_memory=cuda)
    model = UNet(64 if cuda else 16).to(device)
    ema = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    scaler = torch.amp.GradScaler(enabled=cuda)
    alpha_bar = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, device=device), dim=0)
    total = args.epochs * len(loader)

    for epoch in range(args.epochs):
        running = 0.0
        for (x,) in loader:
            x = x.to(device, non_blocking=True)
            t = torch.randint(0, 1000, (x.size(0),), device=device)
            noise, a = torch.randn_like(x), alpha_bar[t].view(-1, 1, 1, 1)
            with torch.autocast(device, enabled=cuda):
                loss = F.mse_loss(model(a.sqrt() * x + (1 - a).sqrt() * noise, t), noise)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            for avg, p in zip(ema.parameters(), model.parameters(), strict=True):
                avg.data.mul_(0.995).add_(p.data, alpha=0.005)
            running += loss.item()
            clock.tick(total, warm=total // 5)
        print(f"epoch {epoch + 1}/{args.epochs}  loss {running / len(loader):.4f}")


if __name__ == "__main__":
    main()
