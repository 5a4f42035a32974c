"""Whisper tiny: the encoder on 30 seconds, and the decoder on 32 tokens."""

import torch
from transformers import WhisperForConditionalGeneration

batch_size = 1


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    def forward(self, sound: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_features=sound, decoder_input_ids=tokens, use_cache=False).logits


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch_size, 80, 3000), torch.randint(50000, (batch_size, 32))]


def get_init_inputs() -> list[object]:
    return []
