"""Inference: embed padded queries, and find each one's nearest documents."""

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(2)
embedding = nn.Embedding(500, 64).to(device)
layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device).eval()
documents = F.normalize(torch.randn(2000, 64), dim=1).to(device)
queries = torch.randint(1, 500, (640, 20))
queries[torch.arange(20) >= torch.randint(8, 21, (640, 1))] = 0

nearest = []
with torch.no_grad():
    for batch in queries.split(16):
        tokens = batch.to(device)
        padding = tokens == 0
        hidden = encoder(embedding(tokens), src_key_padding_mask=padding)
        kept = (~padding).unsqueeze(-1)
        pooled = F.normalize((hidden * kept).sum(1) / kept.sum(1), dim=1)
        similarity = torch.stack([documents @ query for query in pooled])
        nearest.append(similarity.argsort(1, descending=True)[:, :5].cpu())
print(torch.cat(nearest).float().mean())
