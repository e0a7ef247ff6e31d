"""Character-level speech recognition with a BiLSTM and CTC loss, exported from a notebook."""

# In[1]:
import random

import clock
import numpy as np
import torch
import torch.nn as nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

random.seed(42)
torch.manual_seed(42)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
N_MELS, N_CHARS, EPOCHS = 80, 29, 3
if device.type == "cuda":
    BATCH, HIDDEN, N_TRAIN, MAX_CHARS = 32, 384, 1024, 70
else:
    BATCH, HIDDEN, N_TRAIN, MAX_CHARS = 4, 24, 48, 6

# In[2]:
# fake spectrograms: every character is a noisy template that lasts 8 frames
templates = torch.randn(N_CHARS, N_MELS)
data = []
for _ in range(N_TRAIN + BATCH):
    text = torch.randint(1, N_CHARS, (random.randint(MAX_CHARS // 3, MAX_CHARS),))
    mel = templates[text].repeat_interleave(8, dim=0)
    data.append((mel + 0.5 * torch.randn_like(mel), text))


def collate(batch):
    mels, texts = zip(*batch, strict=True)
    mel_lens = torch.tensor([len(m) for m in mels])
    text_lens = torch.tensor([len(t) for t in texts])
    return pad_sequence(mels, batch_first=True), pad_sequence(texts, batch_first=True), mel_lens, text_lens


train_dl = torch.utils.data.DataLoader(data[:N_TRAIN], batch_size=BATCH, shuffle=True, collate_fn=collate)


# In[3]:
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(N_MELS, HIDDEN, 5, stride=2, padding=2)
        self.bn = nn.BatchNorm1d(HIDDEN)
        self.lstm = nn.LSTM(HIDDEN, HIDDEN, 3, batch_first=True, bidirectional=True, dropout=0.2)
        self.fc = nn.Linear(2 * HIDDEN, N_CHARS)

    def forward(self, x, lens):
        x = torch.relu(self.bn(self.conv(x.transpose(1, 2)))).transpose(1, 2)
        lens = (lens + 1) // 2
        x, _ = self.lstm(pack_padded_sequence(x, lens, batch_first=True, enforce_sorted=False))
        x, _ = pad_packed_sequence(x, batch_first=True)
        return self.fc(x).log_softmax(-1), lens


model = Net().to(device)
ctc = nn.CTCLoss(blank=0, zero_infinity=True)
steps = EPOCHS * len(train_dl)
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
sched = torch.optim.lr_scheduler.OneCycleLR(opt, max_lr=2e-3, total_steps=steps)

# In[4]:
losses = []
for epoch in range(EPOCHS):
    for x, y, x_len, y_len in train_dl:
        x, y = x.to(device), y.to(device)
        f0 = random.randint(0, N_MELS - 10)
        x[:, :, f0 : f0 + 10] = 0  # frequency masking
        out, out_len = model(x, x_len)
        loss = ctc(out.transpose(0, 1), y, out_len, y_len)
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        opt.step()
        sched.step()
        losses.append(loss.item())
        clock.tick(steps, warm=steps // 5)
    print("epoch", epoch, "loss", round(np.mean(losses[-len(train_dl) :]), 3))

# In[5]:
model.eval()
x, y, x_len, y_len = collate(data[N_TRAIN:])
with torch.no_grad():
    out, out_len = model(x.to(device), x_len)
print("val loss", round(ctc(out.transpose(0, 1), y.to(device), out_len, y_len).item(), 3))
