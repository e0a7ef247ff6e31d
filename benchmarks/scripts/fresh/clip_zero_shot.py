"""Measure the zero-shot classification accuracy of a CLIP model on a set of photos."""

from collections import Counter

import clock
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm
from transformers import CLIPConfig, CLIPModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    NUM_IMAGES, NUM_CLASSES, BATCH_SIZE, WORKERS = 5000, 1000, 64, 4
    CONFIG = CLIPConfig(vision_config={"patch_size": 16})  # ViT-B/16
else:
    NUM_IMAGES, NUM_CLASSES, BATCH_SIZE, WORKERS = 158, 10, 4, 0
    tiny = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    CONFIG = CLIPConfig(text_config=tiny, vision_config={**tiny, "image_size": 32, "patch_size": 8})
MEAN = torch.tensor([0.4815, 0.4578, 0.4082]).view(3, 1, 1)
STD = torch.tensor([0.2686, 0.2613, 0.2758]).view(3, 1, 1)


class Photos(Dataset):
    def __len__(self):
        return NUM_IMAGES

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        size = CONFIG.vision_config.image_size
        image = rng.integers(0, 256, (size, size, 3), dtype=np.uint8)
        pixels = torch.from_numpy(image).permute(2, 0, 1).float() / 255
        return {"pixel_values": (pixels - MEAN) / STD, "label": int(rng.integers(NUM_CLASSES))}


@torch.no_grad()
def build_classifier(model):
    # stands in for the tokenized "a photo of a {class}"
    prompts = torch.randint(1000, 40000, (NUM_CLASSES, 12))
    prompts[:, 0] = CONFIG.text_config.bos_token_id
    prompts[:, -1] = CONFIG.text_config.eos_token_id
    features = [model.get_text_features(input_ids=ids.to(DEVICE)).pooler_output for ids in prompts.split(250)]
    return F.normalize(torch.cat(features), dim=-1)


@torch.no_grad()
def evaluate(model, classifier, loader):
    top1 = top5 = 0
    predictions, confidences = [], []
    for batch in tqdm(loader, desc="zero-shot"):
        labels = batch["label"].to(DEVICE)
        features = model.get_image_features(pixel_values=batch["pixel_values"].to(DEVICE)).pooler_output
        logits = model.logit_scale.exp() * F.normalize(features, dim=-1) @ classifier.T
        probs, classes = logits.softmax(dim=-1).topk(5)
        hits = classes == labels[:, None]
        top1 += hits[:, 0].sum().item()
        top5 += hits.sum().item()
        predictions.extend(classes[:, 0].tolist())
        confidences.append(probs[:, 0].cpu().numpy())
        clock.tick(len(loader), warm=len(loader) // 5)
    print(f"top-1 {top1 / len(predictions):.2%}, top-5 {top5 / len(predictions):.2%}")
    print(f"mean confidence {np.concatenate(confidences).mean():.4f}")
    print("most predicted:", Counter(predictions).most_common(3))


if __name__ == "__main__":
    torch.manual_seed(0)
    clip = CLIPModel(CONFIG).to(DEVICE).eval()
    photos = DataLoader(Photos(), batch_size=BATCH_SIZE, num_workers=WORKERS, pin_memory=DEVICE == "cuda")
    evaluate(clip, build_classifier(clip), photos)
