"""Train a U-Net to segment organs in CT slices with a cross-entropy plus Dice loss."""

import argparse

import clock
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def double_conv(cin, cout):
    return nn.Sequential(
        nn.Conv2d(cin, cout, 3, padding=1, bias=False),
        nn.BatchNorm2d(cout),
        nn.ReLU(inplace=True),
        nn.Conv2d(cout, cout, 3, padding=1, bias=False),
        nn.BatchNorm2d(cout),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, base, n_classes):
        super().__init__()
        widths = [base * 2**i for i in range(4)]
        self.stem = double_conv(1, base)
        self.downs = nn.ModuleList(double_conv(w, 2 * w) for w in widths)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in reversed(widths))
        self.merges = nn.ModuleList(double_conv(2 * w, w) for w in reversed(widths))
        self.head = nn.Conv2d(base, n_classes, 1)

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.downs:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def dice_score(logits, masks, eps=1e-6):
    probs = logits.softmax(dim=1)
    target = F.one_hot(masks, logits.shape[1]).permute(0, 3, 1, 2).float()
    return ((2 * (probs * target).sum((0, 2, 3)) + eps) / ((probs + target).sum((0, 2, 3)) + eps)).mean()


def train_one_epoch(model, loader, optimizer, scaler, device, total_steps):
    model.train()
    running = 0.0
    for images, masks in loader:
        images, masks = images.to(device), masks.to(device)
        optimizer.zero_grad()
        with torch.autocast(device, enabled=scaler.is_enabled()):
            logits = model(images)
            loss = F.cross_entropy(logits, masks) + 1 - dice_score(logits, masks)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        running += loss.item()
        clock.tick(total_steps, warm=total_steps // 5)
    return running / len(loader)


def main():
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16 if cuda else 2)
    parser.add_argument("--size", type=int, default=256 if cuda else 32)
    parser.add_argument("--base", type=int, default=64 if cuda else 4)
    args = parser.parse_args()
    device = "cuda" if cuda else "cpu"

    torch.manual_seed(42)
    anatomy = F.interpolate(torch.randn(400 if cuda else 16, 1, 8, 8), size=args.size, mode="bilinear")
    masks = torch.bucketize(anatomy[:, 0], torch.tensor([0.0, 0.5, 1.0]))
    dataset = TensorDataset(anatomy + 0.3 * torch.randn_like(anatomy), masks)
    loader = DataLoader(dataset, batch_size=args.batch_size, shuffle=True, pin_memory=cuda)

    model = UNet(args.base, n_classes=4).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    scaler = torch.amp.GradScaler(device, enabled=cuda)
    for epoch in range(args.epochs):
        loss = train_one_epoch(model, loader, optimizer, scaler, device, args.epochs * len(loader))
        scheduler.step()
        print(f"Epoch {epoch + 1}/{args.epochs}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
