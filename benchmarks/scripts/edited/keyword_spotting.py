"""Tag batches of short audio clips with the keyword that a fixed network hears in them."""

from collections import Counter

import numpy as np
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

RATE = 8000
N_FFT, HOP, BANDS = 256, 128, 24
WORDS = ["yes", "no", "up", "down", "left", "right", "stop", "go"]


def recordings(batches=48, size=8):
    rng = np.random.default_rng(11)
    t = np.arange(RATE // 2) / RATE
    for _ in range(batches):
        pitch = rng.uniform(150, 1500, (size, 1))
        loudness = rng.uniform(0.2, 1.0, (size, 1))
        envelope = np.exp(-(((t - rng.uniform(0.1, 0.4, (size, 1))) / 0.08) ** 2))
        voice = envelope * np.sin(2 * np.pi * pitch * t * (1 + t))
        yield (loudness * voice + rng.normal(0, 0.02, voice.shape)).astype(np.float32)


def mel_filters():
    top = 2595 * np.log10(1 + RATE / 2 / 700)
    edges = 700 * (10 ** (np.linspace(0, top, BANDS + 2) / 2595) - 1)
    hertz = np.linspace(0, RATE / 2, N_FFT // 2 + 1)
    rows = [np.interp(hertz, edges[b : b + 3], [0, 1, 0]) for b in range(BANDS)]
    return torch.tensor(np.stack(rows), dtype=torch.float32, device=device)


def features(clip):
    wave = torch.from_numpy(clip).to(device)
    window = torch.hann_window(N_FFT, device=device)
    frames = []
    for start in range(0, len(wave) - N_FFT + 1, HOP):
        frames.append(torch.fft.rfft(wave[start : start + N_FFT] * window).abs() ** 2)
    mel = torch.log(mel_filters() @ torch.stack(frames, dim=1) + 1e-6)
    return (mel - mel.mean()) / mel.std()


torch.manual_seed(11)
model = nn.Sequential(
    nn.Conv1d(BANDS, 48, 5, padding=2),
    nn.BatchNorm1d(48, eps=1e-3),
    nn.ReLU(),
    nn.Conv1d(48, 48, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveMaxPool1d(1),
    nn.Flatten(),
    nn.Linear(48, len(WORDS)),
)
# Stands in for a checkpoint.
model[1].running_mean.normal_(0, 0.1)
model[1].running_var.uniform_(0.02, 0.3)
model.to(device).eval()

results = []
with torch.no_grad():
    for clips in recordings():
        batch = torch.stack([features(clip) for clip in clips])
        probabilities = model(batch).softmax(dim=1)
        for row in probabilities:
            results.append((WORDS[row.argmax().item()], row.max().item()))

print(Counter(word for word, _ in results).most_common())
print(f"mean confidence {np.mean([p for _, p in results]):.6f}")
