"""Steps of public models with random weights, for the other benchmarks. Needs transformers and timm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers

Step = Callable[[], Any]


def llama(hidden: int = 2048) -> Any:
    """Return a Llama of four layers, in bf16."""
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": 4}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 256}
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).bfloat16()


def gpt2() -> Any:
    """Return the smallest GPT-2, in bf16."""
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config()).bfloat16()


def tokens(batch: int, length: int) -> torch.Tensor:
    """Return a batch of random token ids."""
    return torch.randint(32000, (batch, length), device="cuda")


def language(make: Callable[[], Any], batch: int, length: int, training: bool = False) -> Step:
    """Return a language model's forward pass, or in `training` its forward and backward passes."""
    model = make().train(training)
    ids = tokens(batch, length)

    def infer() -> Any:
        with torch.no_grad():
            return model(ids, use_cache=False).logits

    def train() -> Any:
        model.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    return train if training else infer


def generation() -> Step:
    """Return a step in which Llama generates eight tokens after a prompt."""
    model = llama().eval()
    ids = tokens(1, 128)
    return lambda: model.generate(ids, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)


def vision(name: str, batch: int, channels_last: bool = False) -> Step:
    """Return the forward pass of the vision model of that name, in fp16."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = torchvision.models.get_model(name) if "shuffle" in name else timm.create_model(name)
    model = model.to("cuda", torch.float16, memory_format=layout).eval()
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(torch.float16, memory_format=layout)

    def infer() -> Any:
        with torch.no_grad():
            return model(images)

    return infer


def vit_training(batch: int = 128) -> Step:
    """Return ViT-B's forward and backward passes, under autocast."""
    model = timm.create_model("vit_base_patch16_224").to("cuda")
    images = torch.randn(batch, 3, 224, 224, device="cuda")
    labels = tokens(1, batch)[0] % 1000

    def train() -> Any:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        return loss.detach()

    return train


MODELS: dict[str, Callable[[], Step]] = {
    "Llama": partial(language, llama, 8, 2048),
    "Llama training": partial(language, llama, 8, 1024, training=True),
    "GPT-2": partial(language, gpt2, 16, 1024),
    "GPT-2 training": partial(language, gpt2, 16, 1024, training=True),
    "DenseNet-121": partial(vision, "densenet121", 256, channels_last=True),
    "Swin-T": partial(vision, "swin_tiny_patch4_window7_224", 256),
    "ConvNeXt-T": partial(vision, "convnext_tiny", 256, channels_last=True),
    "ViT-B training": vit_training,
    "ShuffleNet": partial(vision, "shufflenet_v2_x1_0", 512),
    "EfficientNet-B0": partial(vision, "efficientnet_b0", 256, channels_last=True),
}
HOST_BOUND: dict[str, Callable[[], Step]] = {
    "Llama generating": generation,
    "DenseNet-121, one image": partial(vision, "densenet121", 1),
}
