"""An evaluation script: greedy generate() over a list of prompts, one at a time."""

import clock
import torch
from transformers import LlamaConfig, LlamaForCausalLM

gpu = torch.cuda.is_available()
device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
width, layers, vocab, new_tokens = (2048, 8, 32000, 24) if gpu else (64, 1, 500, 6)

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=vocab,
    hidden_size=width,
    intermediate_size=width * 11 // 4,
    num_hidden_layers=layers,
    num_attention_heads=width // 64,
    num_key_value_heads=max(1, width // 256),
    pad_token_id=0,
)
with torch.device(device):
    model = LlamaForCausalLM(config).to(dtype).eval()

prompts = [torch.randint(3, vocab, (1, 64)) for _ in range(10)]
answers = []
for prompt in prompts:
    ids = prompt.to(device)
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        min_new_tokens=new_tokens,
        do_sample=False,
    )
    answers.append(out[0, ids.shape[1] :].tolist())
    clock.tick(len(prompts))
print("answer", answers[0][:8])
