"""Fit a small NeRF to rays through a coloured ball (exported from a notebook)."""

# %%
import clock
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

dev = "cuda" if torch.cuda.is_available() else "cpu"
N_rays, N_rand, N_samples = (1_000_000, 4096, 64) if dev == "cuda" else (4000, 64, 16)
W, N_iters = (256, 140) if dev == "cuda" else (32, 40)
near, far, L = 2.0, 6.0, 10
torch.manual_seed(0)
np.random.seed(0)

# %% cameras on a sphere of radius 4, looking at a unit ball on white
rays_o = 4 * F.normalize(torch.randn(N_rays, 3), dim=-1)
rays_d = F.normalize(-rays_o + 0.8 * torch.randn(N_rays, 3), dim=-1)
b = (rays_o * rays_d).sum(-1, keepdim=True)
disc = b**2 - 15
surface = rays_o + (-b - disc.clamp(min=0).sqrt()) * rays_d
pixels = torch.where(disc > 0, 0.5 + 0.5 * surface, 1.0)
rays_o, rays_d, pixels = rays_o.to(dev), rays_d.to(dev), pixels.to(dev)


# %%
def posenc(x, n):
    out = [x]
    for i in range(n):
        out += [torch.sin(2.0**i * x), torch.cos(2.0**i * x)]
    return torch.cat(out, -1)


class NeRF(nn.Module):
    def __init__(self):
        super().__init__()
        d = 3 + 6 * L
        self.layers = nn.ModuleList(nn.Linear(n, W) for n in [d, W, W, W, W, W + d, W, W])
        self.sigma = nn.Linear(W, 1)
        self.rgb = nn.Sequential(nn.Linear(W + 27, W // 2), nn.ReLU(), nn.Linear(W // 2, 3), nn.Sigmoid())

    def forward(self, pts, dirs):
        h = x = posenc(pts, L)
        for i, layer in enumerate(self.layers):
            h = F.relu(layer(h))
            if i == 4:
                h = torch.cat([x, h], -1)
        return self.rgb(torch.cat([h, posenc(dirs, 4)], -1)), F.softplus(self.sigma(h)[..., 0] - 1)


def render(o, d, perturb=True):
    z = torch.linspace(near, far, N_samples).to(dev).expand(len(o), N_samples)
    if perturb:
        z = z + torch.rand(z.shape, device=dev) * (far - near) / N_samples
    pts = o[:, None] + d[:, None] * z[..., None]
    rgb, sigma = model(pts, d[:, None].expand_as(pts))
    dists = torch.cat([z[:, 1:] - z[:, :-1], torch.full_like(z[:, :1], (far - near) / N_samples)], -1)
    alpha = 1 - torch.exp(-sigma * dists)
    T = torch.cumprod(torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha + 1e-10], -1), -1)[:, :-1]
    weights = alpha * T
    return (weights[..., None] * rgb).sum(1) + 1 - weights.sum(1, keepdim=True)


# %% train (the first N_rand rays are held out)
model = NeRF().to(dev)
opt = torch.optim.Adam(model.parameters(), lr=5e-4)
psnrs = []
pbar = trange(N_iters)
for it in pbar:
    idx = np.random.randint(N_rand, N_rays, N_rand)
    loss = F.mse_loss(render(rays_o[idx], rays_d[idx]), pixels[idx])
    opt.zero_grad()
    loss.backward()
    opt.step()
    for g in opt.param_groups:
        g["lr"] = 5e-4 * 0.1 ** (it / N_iters)
    if (it + 1) % 20 == 0:
        with torch.no_grad():
            mse = F.mse_loss(render(rays_o[:N_rand], rays_d[:N_rand], perturb=False), pixels[:N_rand])
        psnrs.append(-10 * np.log10(mse.item()))
        pbar.set_postfix(loss=loss.item(), psnr=psnrs[-1])
    clock.tick(N_iters, warm=N_iters // 5)

# %%
print("held-out PSNR:", np.round(psnrs, 2))
