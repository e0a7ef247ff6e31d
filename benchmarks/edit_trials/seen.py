"""The edits that were at hand while the rule was made."""

from edit_trials import Edit

BY_HAND = "scores.masked_fill(future, -math.inf).softmax(-1) @ v"
BY_QUERY = "torch.stack([documents @ query for query in pooled])"
EDITS = [
    Edit(
        "a fused optimizer, channels-last, and the loss summed on the device",
        "classifier.py",
        True,
        {
            "weight_decay=0.05)": "weight_decay=0.05, fused=True)",
            ").to(device)\naverage": ").to(device, memory_format=torch.channels_last)\naverage",
            "total += loss.item()": "total += loss.detach()",
        },
    ),
    Edit(
        "a compiled model with dropout",
        "classifier.py",
        True,
        {"for epoch": "model.compile()\nfor epoch"},
    ),
    Edit(
        "batches cut from tensors on the device",
        "classifier.py",
        True,
        {
            "    for x, y in loader:\n        x, y = x.to(device), y.to(device)": (
                "    for rows in torch.randperm(len(images)).split(32):\n"
                "        x, y = images[rows].to(device), labels[rows].to(device)"
            )
        },
    ),
    Edit("workers", "classifier.py", True, {"shuffle=True": "shuffle=True, num_workers=2"}),
    Edit(
        "fused attention",
        "language_model.py",
        True,
        {BY_HAND: "F.scaled_dot_product_attention(q, k, v, is_causal=True)"},
    ),
    Edit(
        "one batch in place of two",
        "language_model.py",
        True,
        {"97, 48, 4, 24, 2": "97, 48, 4, 24, 1", "(8,))": "(16,))"},
    ),
    Edit(
        "one matmul and topk",
        "retrieval.py",
        True,
        {BY_QUERY: "pooled @ documents.T", "argsort(1, descending=True)[:, :5]": "topk(5).indices"},
    ),
    Edit("inference mode", "retrieval.py", True, {"torch.no_grad()": "torch.inference_mode()"}),
    Edit(
        "the schedule stepped before the optimizer",
        "classifier.py",
        False,
        {"optimizer.step()\n        schedule.step()": "schedule.step()\n        optimizer.step()"},
    ),
    Edit("a cosine of another length", "classifier.py", False, {"/ 80)": "/ 70)"}),
    Edit(
        "an average that is updated in every other step",
        "classifier.py",
        False,
        {"lerp_(value, 0.01)": "lerp_(value, 0.02 * (schedule.last_epoch % 2))"},
    ),
    Edit(
        "other random numbers, and no clipping",
        "classifier.py",
        False,
        {
            "for epoch": "torch.rand(3)\nfor epoch",
            "        nn.utils.clip_grad_norm_(model.parameters(), 0.2)\n": "",
        },
    ),
    Edit(
        "GELU by tanh",
        "language_model.py",
        False,
        {"F.gelu(self.up(self.second_norm(x)))": 'F.gelu(self.up(self.second_norm(x)), approximate="tanh")'},
    ),
    Edit(
        "attention that is not causal",
        "language_model.py",
        False,
        {BY_HAND: "F.scaled_dot_product_attention(q, k, v)"},
    ),
    Edit(
        "a mean that counts the padding",
        "retrieval.py",
        False,
        {"(hidden * kept).sum(1) / kept.sum(1)": "hidden.mean(1)"},
    ),
]
