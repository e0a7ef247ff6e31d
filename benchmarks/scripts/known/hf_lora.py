"""LoRA fine-tune with the Hugging Face Trainer, with the settings that tutorials copy from each other."""

import tempfile

import clock
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

gpu = torch.cuda.is_available()
width, layers, vocab, max_length, steps = (2048, 6, 32000, 512, 10) if gpu else (64, 1, 500, 32, 10)

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=vocab,
    hidden_size=width,
    intermediate_size=width * 11 // 4,
    num_hidden_layers=layers,
    num_attention_heads=width // 64,
    num_key_value_heads=max(1, width // 256),
    use_cache=False,
)
with torch.device("cuda" if gpu else "cpu"):
    model = LlamaForCausalLM(config).to(torch.bfloat16 if gpu else torch.float32)
model = get_peft_model(
    model, LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
)

lengths = torch.randint(max_length // 8, max_length // 2, (16 * steps,)).tolist()
dataset = [{"input_ids": torch.randint(1, vocab, (n,)).tolist()} for n in lengths]


def collate(examples):
    length = max_length  # padding="max_length"
    ids = torch.tensor([e["input_ids"] + [0] * (length - len(e["input_ids"])) for e in examples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


class Clock(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        clock.tick(steps)


args = TrainingArguments(
    output_dir=tempfile.mkdtemp(),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    gradient_checkpointing=True,
    bf16=gpu,
    learning_rate=2e-4,
    max_steps=steps,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model=model, args=args, train_dataset=dataset, data_collator=collate, callbacks=[Clock()])
trainer.train()
