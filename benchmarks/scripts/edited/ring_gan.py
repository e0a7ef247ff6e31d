"""Train a small GAN on a ring of eight Gaussians."""

import math

import numpy as np
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)
np.random.seed(1)

BATCH = 128
NZ = 8
ITERS = 80


def sample_real(n):
    points = []
    for _ in range(n):
        angle = 2 * math.pi * np.random.randint(8) / 8
        x = 2 * math.cos(angle) + 0.1 * np.random.randn()
        y = 2 * math.sin(angle) + 0.1 * np.random.randn()
        points.append([x, y])
    return torch.tensor(points, dtype=torch.float32).to(device)


netG = nn.Sequential(nn.Linear(NZ, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
netD = nn.Sequential(
    nn.Linear(2, 64),
    nn.LeakyReLU(0.2),
    nn.Linear(64, 64),
    nn.BatchNorm1d(64),
    nn.LeakyReLU(0.2),
    nn.Linear(64, 1),
    nn.Sigmoid(),
).to(device)
criterion = nn.BCELoss()
optD = torch.optim.Adam(netD.parameters(), lr=1e-3, betas=(0.5, 0.999))
optG = torch.optim.Adam(netG.parameters(), lr=1e-3, betas=(0.5, 0.999))

for it in range(ITERS):
    # discriminator
    optD.zero_grad()
    real = sample_real(BATCH)
    fake = netG(torch.randn(BATCH, NZ).to(device))
    errD_real = criterion(netD(real), torch.full((BATCH, 1), 0.9).to(device))
    errD_fake = criterion(netD(fake.detach()), torch.zeros(BATCH, 1).to(device))
    errD = errD_real + errD_fake
    errD.backward()
    optD.step()

    # generator
    optG.zero_grad()
    errG = criterion(netD(fake), torch.ones(BATCH, 1).to(device))
    errG.backward()
    optG.step()

    if it % 10 == 0:
        print(f"[{it}/{ITERS}] Loss_D: {errD.item():.4f} Loss_G: {errG.item():.4f}")

with torch.no_grad():
    radius = netG(torch.randn(1000, NZ).to(device)).norm(dim=1)
print(f"radius of samples: {radius.mean().item():.3f} +- {radius.std().item():.3f}")
