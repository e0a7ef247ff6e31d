"""Edits that were written and labelled without sight of the rule that judges them."""

from . import Edit

RATINGS_PENALTY = """\
        penalty = 0
        for i in range(len(u)):
            penalty = penalty + model.movie.weight[m[i]].pow(2).sum()
        penalty = penalty / len(u) + model.user(u).pow(2).sum(1).mean()
"""
RATINGS_LOADER = "loader = DataLoader(Ratings(), batch_size=256, shuffle=True)\n"

BURGERS_DERIVATIVES = """\
    u = net(torch.cat([x, t], dim=1))
    u_t = grad(u, t)
    u_x = grad(u, x)
    u_xx = grad(u_x, x)
"""
BURGERS_CONDITIONS = """\
def condition_loss(net):
    x0 = torch.linspace(-1, 1, 96).unsqueeze(1).to(device)
    tb = torch.linspace(0, 1, 64).unsqueeze(1).to(device)
    start = net(torch.cat([x0, torch.zeros_like(x0)], dim=1)) + torch.sin(math.pi * x0)
    left = net(torch.cat([-torch.ones_like(tb), tb], dim=1))
    right = net(torch.cat([torch.ones_like(tb), tb], dim=1))
    return start.pow(2).mean() + 0.5 * (left.pow(2).mean() + right.pow(2).mean())
"""

DOCKING_ADVANTAGES = """\
        for e in range(cfg.envs):
            running, following = 0.0, last[e].item()
            for t in reversed(range(cfg.horizon)):
                if dones[t, e]:
                    running, following = 0.0, 0.0
                delta = rewards[t, e].item() + cfg.gamma * following - values[t, e].item()
                running = delta + cfg.gamma * cfg.lam * running
                out[t, e] = running
                following = values[t, e].item()
"""
DOCKING_ROLLOUT = """\
        for _ in range(self.cfg.horizon):
            policy, value = self.net(self.env.state)
            action = policy.sample()
            reward, done = self.env.step(action)
            rows.append((policy.log_prob(action), policy.entropy(), value, reward, done))
        return [torch.stack(column) for column in zip(*rows, strict=True)]
"""

KEYWORD_FEATURES = """\
def features(clip):
    wave = torch.from_numpy(clip).to(device)
    window = torch.hann_window(N_FFT, device=device)
    frames = []
    for start in range(0, len(wave) - N_FFT + 1, HOP):
        frames.append(torch.fft.rfft(wave[start : start + N_FFT] * window).abs() ** 2)
    mel = torch.log(mel_filters() @ torch.stack(frames, dim=1) + 1e-6)
    return (mel - mel.mean()) / mel.std()
"""
KEYWORD_BATCH = "torch.stack([features(clip) for clip in clips])"

EDITS = [
    Edit(
        "vectorize the penalty, take row-wise dot products and fuse Adam",
        "movie_ratings.py",
        True,
        {
            RATINGS_PENALTY: """\
        penalty = (user_rows.square().sum() + movie_rows.square().sum()) / len(u)
""",
            "        dots = torch.diag(self.user(u) @ self.movie(m).T)\n": """\
        user_rows, movie_rows = self.user(u), self.movie(m)
        dots = (user_rows * movie_rows).sum(1)
""",
            "+ float(stars.mean())": "+ self.average, user_rows, movie_rows",
            "        super().__init__()\n": """\
        super().__init__()
        self.average = float(stars.mean())
""",
            "        mse = ((model(u, m) - r) ** 2).mean()\n": """\
        predicted, user_rows, movie_rows = model(u, m)
        mse = nn.functional.mse_loss(predicted, r)
""",
            "lr=0.02)": "lr=0.02, fused=True)",
        },
    ),
    Edit(
        "keep the ratings on the device, shuffle them with randperm and log once an epoch",
        "movie_ratings.py",
        True,
        {
            "import DataLoader, Dataset": "import Dataset",
            RATINGS_LOADER: """\
BATCH = 256
columns = [torch.from_numpy(column).to(device) for column in (users, movies, stars)]
""",
            """\
    for u, m, r in loader:
        u, m, r = u.to(device), m.to(device), r.to(device)
""": """\
    batches = torch.randperm(N_RATINGS, device=device).split(BATCH)
    for rows in batches:
        u, m, r = (column[rows] for column in columns)
""",
            "running += mse.item()": "running = running + mse.detach()",
            "(running / len(loader))": "(running.item() / len(batches))",
        },
    ),
    Edit(
        "vectorize the penalty over the batch's distinct movies, so that repeats count once",
        "movie_ratings.py",
        False,
        {
            RATINGS_PENALTY: """\
        penalty = model.movie(m.unique()).pow(2).sum() / len(u)
        penalty = penalty + model.user(u).pow(2).sum(1).mean()
""",
        },
    ),
    Edit(
        "collate the batches once, so that later epochs are not shuffled anew",
        "movie_ratings.py",
        False,
        {
            "for epoch in range(EPOCHS):\n": """\
batches = [[column.to(device) for column in batch] for batch in loader]

for epoch in range(EPOCHS):
""",
            """\
    for u, m, r in loader:
        u, m, r = u.to(device), m.to(device), r.to(device)
""": """\
    for u, m, r in batches:
""",
        },
    ),
    Edit(
        "carry the derivatives forward through the layers in place of three autograd passes",
        "burgers_pinn.py",
        True,
        {
            BURGERS_DERIVATIVES: """\
    first = net[0]
    u = first(torch.cat([x, t], dim=1))
    u_x, u_t = first.weight[:, 0], first.weight[:, 1]
    u_xx = torch.zeros_like(u_x)
    for layer in net[1:]:
        u = layer(u)
        if isinstance(layer, nn.Tanh):
            slope = 1 - u * u
            u_xx = slope * (u_xx - 2 * u * u_x * u_x)
            u_x, u_t = slope * u_x, slope * u_t
        else:
            u_x, u_t, u_xx = torch.stack([u_x, u_t, u_xx]) @ layer.weight.T
""",
            "- 1).to(device).requires_grad_()": "- 1).to(device)",
            "points, 1).to(device).requires_grad_()": "points, 1).to(device)",
        },
    ),
    Edit(
        "build the initial and boundary points once and run them in one weighted pass",
        "burgers_pinn.py",
        True,
        {
            BURGERS_CONDITIONS: """\
def conditions():
    x0, tb = torch.linspace(-1, 1, 96), torch.linspace(0, 1, 64)
    x = torch.cat([x0, -torch.ones(64), torch.ones(64)])
    t = torch.cat([torch.zeros(96), tb, tb])
    target = torch.cat([-torch.sin(math.pi * x0), torch.zeros(128)])
    weight = torch.cat([torch.full((96,), 1 / 96), torch.full((128,), 1 / 128)])
    return torch.stack([x, t], dim=1).to(device), target.to(device), weight.to(device)


def condition_loss(net, points, target, weight):
    return (net(points).squeeze(1) - target).square() @ weight
""",
            "    history = []\n": "    history = []\n    fixed = conditions()\n",
            "5 * condition_loss(net)": "5 * condition_loss(net, *fixed)",
            "history.append(loss.item())": "history.append(loss.detach())",
            "    return history\n": "    return torch.stack(history).tolist()\n",
        },
    ),
    Edit(
        "take both first derivatives in one pass and keep no graph for the second",
        "burgers_pinn.py",
        False,
        {
            BURGERS_DERIVATIVES: """\
    u = net(torch.cat([x, t], dim=1))
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, retain_graph=True)
""",
        },
    ),
    Edit(
        "run the initial and boundary points in one pass under one mean, which reweights them",
        "burgers_pinn.py",
        False,
        {
            BURGERS_CONDITIONS: """\
X0, TB = torch.linspace(-1, 1, 96), torch.linspace(0, 1, 64)
EDGE_X = torch.cat([X0, -torch.ones_like(TB), torch.ones_like(TB)])
EDGE_T = torch.cat([torch.zeros_like(X0), TB, TB])
EDGE = torch.stack([EDGE_X, EDGE_T], dim=1).to(device)
EDGE_U = torch.cat([-torch.sin(math.pi * X0), torch.zeros(2 * len(TB))]).to(device)


def condition_loss(net):
    return 2 * nn.functional.mse_loss(net(EDGE).squeeze(1), EDGE_U)
""",
        },
    ),
    Edit(
        "roll out without a graph, score the rollout in one pass and vectorize the advantages",
        "docking_agent.py",
        True,
        {
            DOCKING_ROLLOUT: """\
        with torch.no_grad():
            for _ in range(self.cfg.horizon):
                state = self.env.state
                action = Categorical(logits=self.net.actor(self.net.body(state))).sample()
                rows.append((state, action, *self.env.step(action)))
        states, actions, rewards, dones = map(torch.stack, zip(*rows, strict=True))
        policy, values = self.net(states)
        return policy.log_prob(actions), policy.entropy(), values, rewards, dones
""",
            DOCKING_ADVANTAGES: """\
        alive = ~dones
        deltas = rewards + cfg.gamma * torch.cat([values[1:], last[None]]) * alive - values
        running = torch.zeros_like(last)
        for t in reversed(range(cfg.horizon)):
            running = deltas[t] + cfg.gamma * cfg.lam * running * alive[t]
            out[t] = running
""",
        },
    ),
    Edit(
        "vectorize the advantages, but let their running sum cross the ends of episodes",
        "docking_agent.py",
        False,
        {
            DOCKING_ADVANTAGES: """\
        following = torch.cat([values[1:], last[None]]).masked_fill(dones, 0)
        deltas = rewards + cfg.gamma * following - values
        running = torch.zeros_like(last)
        for t in reversed(range(cfg.horizon)):
            running = deltas[t] + cfg.gamma * cfg.lam * running
            out[t] = running
""",
        },
    ),
    Edit(
        "list the parameters once as a generator, which leaves the clipping nothing to clip",
        "docking_agent.py",
        False,
        {
            "        self.opt = torch.optim.RMSprop(self.net.parameters(), lr=cfg.lr, eps=1e-5)\n": """\
        self.params = (p for p in self.net.parameters() if p.requires_grad)
        self.opt = torch.optim.RMSprop(self.params, lr=cfg.lr, eps=1e-5, foreach=True)
""",
            "clip_grad_norm_(self.net.parameters(), self.cfg.max_norm)": (
                "clip_grad_norm_(self.params, self.cfg.max_norm, foreach=True)"
            ),
        },
    ),
    Edit(
        "compute a batch's features with one STFT and build the filters once",
        "keyword_spotting.py",
        True,
        {
            KEYWORD_FEATURES: """\
FILTERS = mel_filters()
WINDOW = torch.hann_window(N_FFT, device=device)


def log_mel(clips):
    waves = torch.from_numpy(clips).to(device)
    spectra = torch.stft(waves, N_FFT, HOP, window=WINDOW, center=False, return_complex=True)
    mel = torch.log(FILTERS @ (spectra.real.square() + spectra.imag.square()) + 1e-6)
    std, mean = torch.std_mean(mel, dim=(1, 2), keepdim=True)
    return (mel - mean) / std
""",
            KEYWORD_BATCH: "log_mel(clips)",
        },
    ),
    Edit(
        "fold the batch norm into its convolution and read the results back at the end",
        "keyword_spotting.py",
        True,
        {
            "model.to(device).eval()\n": """\
model.to(device).eval()
model = nn.Sequential(nn.utils.fuse_conv_bn_eval(model[0], model[1]), *model[2:])
""",
            "results = []\nwith torch.no_grad():\n": "outputs = []\nwith torch.inference_mode():\n",
            """\
        probabilities = model(batch).softmax(dim=1)
        for row in probabilities:
            results.append((WORDS[row.argmax().item()], row.max().item()))
""": """\
        outputs.append(model(batch).softmax(dim=1))

confidence, index = torch.cat(outputs).max(dim=1)
results = [(WORDS[i], p) for i, p in zip(index.tolist(), confidence.tolist(), strict=True)]
""",
        },
    ),
    Edit(
        "compute a batch's features at once, but normalize over the batch and not each clip",
        "keyword_spotting.py",
        False,
        {
            KEYWORD_FEATURES: """\
FILTERS = mel_filters()
WINDOW = torch.hann_window(N_FFT, device=device)


def features(clips):
    frames = torch.from_numpy(clips).to(device).unfold(-1, N_FFT, HOP)
    power = torch.fft.rfft(frames * WINDOW).abs() ** 2
    mel = torch.log(FILTERS @ power.mT + 1e-6)
    return (mel - mel.mean()) / mel.std()
""",
            KEYWORD_BATCH: "features(clips)",
        },
    ),
    Edit(
        "fold the batch norm by hand, with the default epsilon in place of the layer's",
        "keyword_spotting.py",
        False,
        {
            "model.to(device).eval()\n": """\
conv, norm = model[0], model[1]
with torch.no_grad():
    scale = norm.weight * torch.rsqrt(norm.running_var + 1e-5)
    conv.weight.mul_(scale[:, None, None])
    conv.bias.copy_((conv.bias - norm.running_mean) * scale + norm.bias)
model[1] = nn.Identity()
model.to(device).eval()
""",
        },
    ),
]
