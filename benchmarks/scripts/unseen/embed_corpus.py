"""Embed a corpus of passages with a BERT bi-encoder and run a few nearest-neighbour queries against it."""

import clock
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import BertConfig, BertModel

PAD, CLS, SEP = 0, 101, 102

if torch.cuda.is_available():
    DEVICE, DTYPE = "cuda", torch.float16
    NUM_PASSAGES, BATCH_SIZE, MAX_LENGTH = 20_000, 64, 256
    CONFIG = BertConfig()
else:
    DEVICE, DTYPE = "cpu", torch.float32
    NUM_PASSAGES, BATCH_SIZE, MAX_LENGTH = 300, 8, 48
    CONFIG = BertConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128)


def load_passages(count):
    # Stand-in for the tokenized dump.
    rng = np.random.default_rng(7)
    lengths = rng.lognormal(np.log(MAX_LENGTH / 3), 0.4, count).astype(int).clip(8, MAX_LENGTH - 2)
    return [[CLS, *rng.integers(1000, CONFIG.vocab_size, n).tolist(), SEP] for n in lengths]


def pad_batch(rows):
    longest = max(len(row) for row in rows)
    input_ids = torch.tensor([row + [PAD] * (longest - len(row)) for row in rows])
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


def mean_pooling(token_embeddings, attention_mask):
    mask = attention_mask.unsqueeze(-1).expand(token_embeddings.size()).float()
    return torch.sum(token_embeddings * mask, 1) / torch.clamp(mask.sum(1), min=1e-9)


@torch.inference_mode()
def encode(model, batch):
    batch = {k: v.to(DEVICE) for k, v in batch.items()}
    output = model(**batch)
    pooled = mean_pooling(output.last_hidden_state, batch["attention_mask"])
    return F.normalize(pooled, p=2, dim=1).cpu().numpy()


def build_index(model, passages):
    loader = DataLoader(passages, batch_size=BATCH_SIZE, collate_fn=pad_batch)
    chunks = []
    for batch in tqdm(loader, desc="Encoding"):
        chunks.append(encode(model, batch))
        clock.tick(len(loader), warm=len(loader) // 5)
    return np.concatenate(chunks)


def main():
    torch.manual_seed(7)
    model = BertModel(CONFIG, add_pooling_layer=False).to(DEVICE, DTYPE).eval()
    passages = load_passages(NUM_PASSAGES)
    index = build_index(model, passages)
    print(f"Indexed {index.shape[0]} passages, dim={index.shape[1]} ({index.nbytes / 1e6:.1f} MB)")

    # Sanity check: the first half of a passage should find the passage.
    queries = [[*p[: len(p) // 2], SEP] for p in passages[:100]]
    scores = encode(model, pad_batch(queries)) @ index.T
    top10 = np.argsort(-scores, axis=1)[:, :10]
    recall = np.mean([i in hits for i, hits in enumerate(top10)])
    print(f"Recall@10: {recall:.2f}, mean best score: {scores.max(axis=1).mean():.4f}")


if __name__ == "__main__":
    main()
