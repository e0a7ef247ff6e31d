"""Train an encoder-decoder Transformer for machine translation with the Noam schedule."""

import logging
import math
import random

import clock
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

log = logging.getLogger("nmt")
PAD, BOS, EOS = 0, 1, 2


class Translator(nn.Module):
    def __init__(self, vocab: int, dim: int, layers: int) -> None:
        super().__init__()
        self.dim = dim
        self.tokens = nn.Embedding(vocab, dim, padding_idx=PAD)
        self.transformer = nn.Transformer(dim, 8, layers, layers, 4 * dim, dropout=0.1, batch_first=True)
        self.generator = nn.Linear(dim, vocab)
        angles = torch.arange(256)[:, None] * torch.exp(-math.log(10000) * torch.arange(0, dim, 2) / dim)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def embed(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions[: ids.size(1)]

    def forward(self, src: Tensor, tgt: Tensor) -> Tensor:
        causal = torch.ones(tgt.size(1), tgt.size(1), dtype=torch.bool, device=tgt.device).triu(1)
        hidden = self.transformer(
            self.embed(src),
            self.embed(tgt),
            tgt_mask=causal,
            src_key_padding_mask=src == PAD,
            tgt_key_padding_mask=tgt == PAD,
            memory_key_padding_mask=src == PAD,
        )
        return self.generator(hidden)


def make_pair(vocab: int, max_len: int) -> tuple[Tensor, Tensor]:
    words = [random.randrange(3, vocab) for _ in range(min(max_len, 3 + int(random.gammavariate(3, 7))))]
    return torch.tensor([*words, EOS]), torch.tensor([BOS, *reversed(words), EOS])


def collate(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [pad_sequence(side, batch_first=True, padding_value=PAD) for side in zip(*pairs, strict=True)]


class Trainer:
    def __init__(self, model: Translator, device: str, warmup: int = 400) -> None:
        self.model, self.device = model.to(device), device
        self.criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=model.dim**-0.5, betas=(0.9, 0.98), eps=1e-9)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) ** -0.5, (step + 1) * warmup**-1.5)
        )

    def train_step(self, src: Tensor, tgt: Tensor) -> float:
        logits = self.model(src, tgt[:, :-1])
        loss = self.criterion(logits.flatten(0, 1), tgt[:, 1:].flatten())
        self.optimizer.zero_grad(set_to_none=True)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        return loss.item()

    def fit(self, loader: DataLoader) -> None:
        self.model.train()
        losses = []
        for step, (src, tgt) in enumerate(loader, 1):
            losses.append(self.train_step(src.to(self.device), tgt.to(self.device)))
            if step % 10 == 0:
                lr = self.scheduler.get_last_lr()[0]
                log.info("step %d | loss %.3f | lr %.2e", step, sum(losses[-10:]) / 10, lr)
            clock.tick(len(loader), warm=len(loader) // 5)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s: %(message)s")
    random.seed(1)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        device, vocab, dim, layers, max_len, batch_size, steps = "cuda", 16000, 512, 6, 80, 64, 100
    else:
        device, vocab, dim, layers, max_len, batch_size, steps = "cpu", 200, 32, 1, 24, 4, 40
    corpus = [make_pair(vocab, max_len) for _ in range(batch_size * steps)]
    train_loader = DataLoader(corpus, batch_size=batch_size, shuffle=True, collate_fn=collate)
    Trainer(Translator(vocab, dim, layers), device).fit(train_loader)
