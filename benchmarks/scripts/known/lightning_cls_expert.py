"""lightning_cls.py with more workers, pinned batches, bf16 and channels-last."""

import clock
import lightning as L
import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchmetrics
from PIL import Image
from torch.utils.data import DataLoader, Dataset

gpu = torch.cuda.is_available()
name, size, batch_size, steps = ("resnet50", 224, 64, 90) if gpu else ("resnet10t", 32, 4, 16)


class Pictures(Dataset):
    def __init__(self):
        self.pixels = np.random.default_rng(0).integers(0, 256, (64, size + 96, size + 96, 3), dtype=np.uint8)

    def __len__(self):
        return batch_size * steps * 4

    def __getitem__(self, i):
        x, y = np.random.randint(0, 32, 2)
        image = Image.fromarray(self.pixels[i % 64]).crop((x, y, x + size + 64, y + size + 64))
        image = image.resize((size, size), Image.BICUBIC)
        if np.random.rand() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float() / 255
        return (tensor - 0.45) / 0.225, i % 100


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model(name, num_classes=100).to(memory_format=torch.channels_last)
        self.accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=100, validate_args=False)
        self.f1 = torchmetrics.F1Score(
            task="multiclass", num_classes=100, average="macro", validate_args=False
        )

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x.contiguous(memory_format=torch.channels_last))
        loss = F.cross_entropy(logits, y)
        self.log("loss", loss, prog_bar=True)
        self.log("acc", self.accuracy(logits, y), prog_bar=True)
        self.log("f1", self.f1(logits, y), prog_bar=True)
        return loss

    def on_train_batch_end(self, *args):
        clock.tick(steps, warm=steps // 3)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, fused=gpu)


if __name__ == "__main__":
    L.seed_everything(0)
    loader = DataLoader(
        Pictures(), batch_size=batch_size, shuffle=True, num_workers=10 if gpu else 2, pin_memory=gpu
    )
    trainer = L.Trainer(
        max_steps=steps,
        devices=1,
        precision="bf16-mixed",
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), loader)
