"""MiniLM on 128 tokens, of which the last 28 are padding."""

import torch
from transformers import AutoModel

batch_size = 1


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


def get_inputs() -> list[torch.Tensor]:
    return [
        torch.randint(30000, (batch_size, 128)),
        (torch.arange(128) < 100).long().repeat(batch_size, 1),
    ]


def get_init_inputs() -> list[object]:
    return []
