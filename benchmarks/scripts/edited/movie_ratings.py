"""Fit a matrix factorization with biases to star ratings."""

import numpy as np
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, Dataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(7)
rng = np.random.default_rng(7)

N_USERS, N_MOVIES, N_RATINGS, DIM = 400, 250, 3840, 16
EPOCHS = 4
REG = 0.05

taste = rng.normal(size=(N_USERS, 4))
genre = rng.normal(size=(N_MOVIES, 4))
popularity = 1 / np.arange(5, N_MOVIES + 5)
users = rng.integers(N_USERS, size=N_RATINGS)
movies = rng.choice(N_MOVIES, size=N_RATINGS, p=popularity / popularity.sum())
stars = 3.4 + 0.5 * (taste[users] * genre[movies]).sum(1) + rng.normal(0, 0.3, N_RATINGS)
stars = stars.round().clip(1, 5).astype(np.float32)


class Ratings(Dataset):
    def __len__(self):
        return N_RATINGS

    def __getitem__(self, i):
        return torch.tensor(users[i]), torch.tensor(movies[i]), torch.tensor(stars[i])


class Factorization(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(N_USERS, DIM)
        self.movie = nn.Embedding(N_MOVIES, DIM)
        self.user_bias = nn.Parameter(torch.zeros(N_USERS))
        self.movie_bias = nn.Parameter(torch.zeros(N_MOVIES))
        nn.init.normal_(self.user.weight, std=0.2)
        nn.init.normal_(self.movie.weight, std=0.2)

    def forward(self, u, m):
        dots = torch.diag(self.user(u) @ self.movie(m).T)
        return dots + self.user_bias[u] + self.movie_bias[m] + float(stars.mean())


loader = DataLoader(Ratings(), batch_size=256, shuffle=True)
model = Factorization().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)

for epoch in range(EPOCHS):
    running = 0.0
    for u, m, r in loader:
        u, m, r = u.to(device), m.to(device), r.to(device)
        mse = ((model(u, m) - r) ** 2).mean()
        penalty = 0
        for i in range(len(u)):
            penalty = penalty + model.movie.weight[m[i]].pow(2).sum()
        penalty = penalty / len(u) + model.user(u).pow(2).sum(1).mean()
        loss = mse + REG * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += mse.item()
    scheduler.step()
    print(f"epoch {epoch + 1}: rmse {(running / len(loader)) ** 0.5:.4f}")
