"""Score images of parts for defects by how far their patch features lie from those of known good parts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
rng = np.random.RandomState(0)
K = 3


def photograph(n, defect_rate):
    stripes = 128 + 50 * np.sin(np.arange(24) / 2)
    images = stripes + 12 * rng.randn(n, 3, 24, 24)
    for i in np.flatnonzero(rng.rand(n) < defect_rate):
        row, col = rng.randint(0, 20, 2)
        images[i, :, row : row + 4, col : col + 4] += 70
    return images.clip(0, 255).astype(np.uint8)


def preprocess(images):
    out = []
    for image in images:
        image = image.astype(np.float32)
        out.append((image - image.mean()) / image.std())
    return torch.from_numpy(np.stack(out)).to(device)


backbone = nn.Sequential(
    nn.Conv2d(3, 16, 3, stride=2, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 24, 3, stride=2, padding=1),
    nn.BatchNorm2d(24),
    nn.ReLU(),
).to(device)

with torch.no_grad():
    good = preprocess(photograph(8, 0.0))
    for _ in range(10):  # adapt the batch statistics to this camera
        backbone(good)
    backbone.eval()
    bank = backbone(good).permute(0, 2, 3, 1).reshape(-1, 24)

    scores = []
    for _ in range(50):
        x = preprocess(photograph(6, 0.2))
        features = (backbone(x) + backbone(x.flip(2)).flip(2)) / 2
        batch_scores = []
        for fmap in features:
            patches = fmap.flatten(1).T
            distances = (patches[:, None] - bank[None]).pow(2).sum(-1).sqrt()
            nearest = distances.sort(dim=1).values[:, :K].mean(1)
            heat = F.avg_pool2d(nearest.view(1, 1, 6, 6), 2, stride=1)
            batch_scores.append(heat.max().item())
        scores.extend(batch_scores)

print(f"{len(scores)} parts, median score {np.median(scores):.4f}, worst {np.max(scores):.4f}")
print("to inspect:", np.argsort(scores)[::-1][:10].tolist())
