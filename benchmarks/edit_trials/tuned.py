"""Edits that were written without sight of the first rule, and that today's was then tuned on."""

from . import Edit

GAN_SAMPLER = """\
    points = []
    for _ in range(n):
        angle = 2 * math.pi * np.random.randint(8) / 8
        x = 2 * math.cos(angle) + 0.1 * np.random.randn()
        y = 2 * math.sin(angle) + 0.1 * np.random.randn()
        points.append([x, y])
    return torch.tensor(points, dtype=torch.float32).to(device)
"""
GAN_DISCRIMINATOR_LOSSES = """\
    errD_real = criterion(netD(real), torch.full((BATCH, 1), 0.9).to(device))
    errD_fake = criterion(netD(fake.detach()), torch.zeros(BATCH, 1).to(device))
"""
GRU_LOOP = """\
        outputs = []
        for t in range(x.size(0)):
            h = self.rnn(x[t], h)
            outputs.append(self.head(h))
        return torch.stack(outputs), h
"""
GRAPH_GROUPS = """\
        groups = []
        for param in self.model.parameters():
            decay = self.cfg.weight_decay if param.ndim > 1 else 0.0
            groups.append({"params": [param], "weight_decay": decay})
        return torch.optim.AdamW(groups, lr=self.cfg.lr)
"""
GRAPH_NORMALIZATION = """\
        adj = bonds + torch.eye(len(atoms), device=bonds.device)
        scale = torch.diag(adj.sum(1) ** -0.5)
        adj = scale @ adj @ scale
"""
GRAPH_LOSS_LOOP = """\
        loss = 0
        for atoms, bonds, target in batch:
            pred = self.model(atoms.to(device), bonds.to(device))
            loss = loss + (pred - target.to(device)) ** 2
        return loss / len(batch)
"""
# Pads each batch of graphs to its largest. How the nodes are then pooled is left to the edit.
PADDED_GRAPHS = {
    "class GraphNet(nn.Module):\n": """\
def collate(items):
    size = max(len(atoms) for atoms, _, _ in items)
    all_atoms = torch.zeros(len(items), size, dtype=torch.long)
    all_bonds = torch.zeros(len(items), size, size)
    mask = torch.zeros(len(items), size, 1)
    for i, (atoms, bonds, _) in enumerate(items):
        n = len(atoms)
        all_atoms[i, :n] = atoms
        all_bonds[i, :n, :n] = bonds
        mask[i, :n] = 1
    return all_atoms, all_bonds, mask, torch.stack([target for _, _, target in items])


class GraphNet(nn.Module):
""",
    "collate_fn=list": "collate_fn=collate",
    "def forward(self, atoms, bonds):": "def forward(self, atoms, bonds, mask):",
    GRAPH_NORMALIZATION: """\
        adj = bonds + torch.eye(atoms.size(1), device=bonds.device)
        scale = adj.sum(-1).rsqrt()
        adj = scale[:, :, None] * adj * scale[:, None, :]
""",
    GRAPH_LOSS_LOOP: """\
        atoms, bonds, mask, target = (tensor.to(device) for tensor in batch)
        return nn.functional.mse_loss(self.model(atoms, bonds, mask), target)
""",
}
SCORING_PREPROCESS = """\
    out = []
    for image in images:
        image = image.astype(np.float32)
        out.append((image - image.mean()) / image.std())
    return torch.from_numpy(np.stack(out)).to(device)
"""
SCORING_FLIP = "        features = (backbone(x) + backbone(x.flip(2)).flip(2)) / 2\n"
SCORING_LOOP = """\
        batch_scores = []
        for fmap in features:
            patches = fmap.flatten(1).T
            distances = (patches[:, None] - bank[None]).pow(2).sum(-1).sqrt()
            nearest = distances.sort(dim=1).values[:, :K].mean(1)
            heat = F.avg_pool2d(nearest.view(1, 1, 6, 6), 2, stride=1)
            batch_scores.append(heat.max().item())
        scores.extend(batch_scores)
"""

EDITS = [
    Edit(
        "draw the real points all at once with torch, in place of one by one with numpy",
        "ring_gan.py",
        True,
        {
            GAN_SAMPLER: """\
    angle = torch.randint(8, (n,), device=device) * (2 * math.pi / 8)
    centers = 2 * torch.stack([angle.cos(), angle.sin()], dim=1)
    return centers + 0.1 * torch.randn(n, 2, device=device)
""",
        },
    ),
    Edit(
        "fuse the sigmoid into the loss, hoist the labels and skip the discriminator's unused gradients",
        "ring_gan.py",
        True,
        {
            "    nn.Sigmoid(),\n": "",
            "criterion = nn.BCELoss()\n": """\
criterion = nn.BCEWithLogitsLoss()
real_labels = torch.full((BATCH, 1), 0.9, device=device)
fake_labels = torch.zeros(BATCH, 1, device=device)
fooled_labels = torch.ones(BATCH, 1, device=device)
""",
            GAN_DISCRIMINATOR_LOSSES: """\
    errD_real = criterion(netD(real), real_labels)
    errD_fake = criterion(netD(fake.detach()), fake_labels)
""",
            "    errG = criterion(netD(fake), torch.ones(BATCH, 1).to(device))\n    errG.backward()\n": """\
    netD.requires_grad_(False)
    errG = criterion(netD(fake), fooled_labels)
    errG.backward()
    netD.requires_grad_(True)
""",
        },
    ),
    Edit(
        "replace the loop over a GRU cell by nn.GRU and apply the head once",
        "load_forecaster.py",
        True,
        {
            "nn.GRUCell(1, hidden)": "nn.GRU(1, hidden)",
            GRU_LOOP: """\
        states, last = self.rnn(x, h.unsqueeze(0))
        return self.head(states), last.squeeze(0)
""",
        },
    ),
    Edit(
        "pad the graphs into one batch and pool over the real nodes",
        "molecule_trainer.py",
        True,
        {**PADDED_GRAPHS, "h.mean(0)": "(h * mask).sum(1) / mask.sum(1)"},
    ),
    Edit(
        "normalize each graph once in the data set, and merge the parameter groups into two for fused AdamW",
        "molecule_trainer.py",
        True,
        {
            "            self.items.append((atoms, bonds, target))\n": """\
            adj = bonds + torch.eye(n)
            scale = adj.sum(1).rsqrt()
            self.items.append((atoms, adj * torch.outer(scale, scale), target))
""",
            "def forward(self, atoms, bonds):": "def forward(self, atoms, adj):",
            GRAPH_NORMALIZATION: "",
            GRAPH_GROUPS: """\
        params = list(self.model.parameters())
        groups = [
            {"params": [p for p in params if p.ndim > 1], "weight_decay": self.cfg.weight_decay},
            {"params": [p for p in params if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.cfg.lr, fused=True)
""",
        },
    ),
    Edit(
        "score a whole batch with cdist and topk, and read the scores back once at the end",
        "defect_scoring.py",
        True,
        {
            SCORING_LOOP: """\
        distances = torch.cdist(features.flatten(2).transpose(1, 2), bank[None])
        nearest = distances.topk(K, dim=-1, largest=False).values.mean(-1)
        heat = F.avg_pool2d(nearest.view(-1, 1, 6, 6), 2, stride=1)
        scores.append(heat.amax(dim=(1, 2, 3)))
    scores = torch.cat(scores).tolist()
""",
        },
    ),
    Edit(
        "fold batch norm into the convolutions and pass the images and their flips in one call",
        "defect_scoring.py",
        True,
        {
            "    backbone.eval()\n": """\
    backbone.eval()
    fuse = nn.utils.fuse_conv_bn_eval
    backbone = nn.Sequential(
        fuse(backbone[0], backbone[1]),
        nn.ReLU(inplace=True),
        fuse(backbone[3], backbone[4]),
        nn.ReLU(inplace=True),
    )
""",
            SCORING_FLIP: """\
        upright, flipped = backbone(torch.cat([x, x.flip(2)])).chunk(2)
        features = (upright + flipped.flip(2)) / 2
""",
        },
    ),
    Edit(
        "pass real and fake points through the discriminator in one call, sharing batch statistics",
        "ring_gan.py",
        False,
        {
            GAN_DISCRIMINATOR_LOSSES: """\
    out_real, out_fake = netD(torch.cat([real, fake.detach()])).chunk(2)
    errD_real = criterion(out_real, torch.full_like(out_real, 0.9))
    errD_fake = criterion(out_fake, torch.zeros_like(out_fake))
""",
        },
    ),
    Edit(
        "make the labels once and draw noise on the device, giving the generator the smoothed label too",
        "ring_gan.py",
        False,
        {
            "for it in range(ITERS):\n": """\
real_labels = torch.full((BATCH, 1), 0.9, device=device)
fake_labels = torch.zeros(BATCH, 1, device=device)

for it in range(ITERS):
""",
            "torch.randn(BATCH, NZ).to(device)": "torch.randn(BATCH, NZ, device=device)",
            GAN_DISCRIMINATOR_LOSSES: """\
    errD_real = criterion(netD(real), real_labels)
    errD_fake = criterion(netD(fake.detach()), fake_labels)
""",
            "torch.ones(BATCH, 1).to(device)": "real_labels",
        },
    ),
    Edit(
        "draw the real points all at once, with the same jitter on both coordinates",
        "ring_gan.py",
        False,
        {
            GAN_SAMPLER: """\
    angle = 2 * math.pi * np.random.randint(8, size=(n, 1)) / 8
    points = 2 * np.hstack([np.cos(angle), np.sin(angle)]) + 0.1 * np.random.randn(*angle.shape)
    return torch.tensor(points, dtype=torch.float32, device=device)
""",
        },
    ),
    Edit(
        "replace the loop over a GRU cell by nn.GRU, without carrying the state from one window to the next",
        "load_forecaster.py",
        False,
        {
            "nn.GRUCell(1, hidden)": "nn.GRU(1, hidden)",
            "def forward(self, x, h):": "def forward(self, x):",
            GRU_LOOP: """\
        states, _ = self.rnn(x)
        return self.head(states)
""",
            "    h = torch.zeros(series.size(1), args.hidden, device=device)\n": "",
            "pred, h = model(x, h.detach())": "pred = model(x)",
        },
    ),
    Edit(
        "defer reading the losses and hoist the parameters, as a generator that the first clipping uses up",
        "load_forecaster.py",
        False,
        {
            "    losses = []\n": """\
    losses = []
    params = model.parameters()
    series = series.to(device)
""",
            "series[i : i + args.bptt].to(device)": "series[i : i + args.bptt]",
            "series[i + 1 : i + 1 + args.bptt].to(device)": "series[i + 1 : i + 1 + args.bptt]",
            "clip_grad_norm_(model.parameters(), args.clip)": "clip_grad_norm_(params, args.clip)",
            "losses.append(loss.item())": "losses.append(loss.detach())",
            "return np.mean(losses)": "return torch.stack(losses).mean().item()",
        },
    ),
    Edit(
        "pad the graphs into one batch and pool over the padding as well",
        "molecule_trainer.py",
        False,
        {
            **PADDED_GRAPHS,
            "h = self.embed(atoms)": "h = self.embed(atoms) * mask",
            "h.mean(0)": "h.mean(1)",
        },
    ),
    Edit(
        "merge the parameter groups into one for fused AdamW, which decays biases and norms too",
        "molecule_trainer.py",
        False,
        {
            GRAPH_GROUPS: """\
        params = self.model.parameters()
        return torch.optim.AdamW(params, lr=self.cfg.lr, weight_decay=self.cfg.weight_decay, fused=True)
""",
        },
    ),
    Edit(
        "standardize the images on the device, by channel in place of by image",
        "defect_scoring.py",
        False,
        {
            SCORING_PREPROCESS: """\
    x = torch.from_numpy(images).to(device).float()
    std, mean = torch.std_mean(x, dim=(-2, -1), correction=0, keepdim=True)
    return (x - mean) / std
""",
        },
    ),
]
