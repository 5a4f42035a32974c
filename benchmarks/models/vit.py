"""ViT-B/16 on 224 x 224 images."""

import torch
from transformers import AutoModelForImageClassification

batch_size = 1


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images).logits


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch_size, 3, 224, 224)]


def get_init_inputs() -> list[object]:
    return []
