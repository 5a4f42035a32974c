"""ResNet-50 on 224 x 224 images."""

import timm
import torch

batch_size = 1


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch_size, 3, 224, 224)]


def get_init_inputs() -> list[object]:
    return []
