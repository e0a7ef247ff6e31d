"""A nanoGPT-style model that is already under torch.compile. A NaN check in each block breaks the graph."""

import clock
import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
vocab, width, layers, batch, length, steps = (
    (50257, 768, 4, 16, 1024, 24) if device == "cuda" else (257, 64, 2, 2, 16, 12)
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(b, t, 3, c // 64, 64).permute(2, 0, 3, 1, 4)
        x = x + self.proj(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(b, t, c)
        )
        if torch.isnan(x).any():
            print("NaN after attention")
        return x + self.mlp(self.ln2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.ln(x)).flatten(0, 1), targets.flatten())


torch.manual_seed(0)
data = torch.randint(min(vocab, 50257), (1_000_000,))
with torch.device(device):
    model = torch.compile(GPT())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

for step in range(steps):
    starts = torch.randint(len(data) - length - 1, (batch,))
    ids = torch.stack([data[i : i + length] for i in starts]).to(device)
    targets = torch.stack([data[i + 1 : i + 1 + length] for i in starts]).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(ids, targets)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    clock.tick(steps)
print(f"answer {loss.item():.1f}")
