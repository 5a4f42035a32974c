"""DistilGPT2's prefill of 128 tokens."""

import torch
from transformers import AutoModelForCausalLM

batch_size = 1


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(50000, (batch_size, 128))]


def get_init_inputs() -> list[object]:
    return []
