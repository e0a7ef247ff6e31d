"""An fp32 Transformer encoder under DDP, with gradient accumulation, as torchrun starts it."""

import os

import clock
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

gpu = torch.cuda.is_available()
width, layers, batch, length, steps, accumulate = (768, 6, 32, 256, 12, 2) if gpu else (64, 1, 4, 16, 12, 2)

dist.init_process_group("nccl" if gpu else "gloo")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30522, width), nn.Linear(width, 4)
        self.body = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True), layers
        )

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)).mean(1))


model = DDP(Encoder().to(device), find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(steps):
    for _ in range(accumulate):
        ids, labels = torch.randint(30522, (batch, length)).to(device), torch.randint(4, (batch,)).to(device)
        loss = F.cross_entropy(model(ids), labels) / accumulate
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
    last = loss.item()
    clock.tick(steps)
if dist.get_rank() == 0:
    print(f"answer {last:.1f}")
dist.destroy_process_group()
