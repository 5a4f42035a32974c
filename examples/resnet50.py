"""Classify an image with ResNet-50. Needs `pip install timm`."""

import timm
import torch
from timm.data import ImageNetInfo

model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
# With freeze, the filters are packed once. Leave it out if the weights will change.
fast = torch.compile(model, backend="balun", options={"strict": True, "freeze": True})

# Yours go here, as RGB normalised with ImageNet's means and deviations. This one is a chessboard.
squares = torch.arange(224) // 28
images = ((squares + squares[:, None]) % 2 * 4.0 - 2).expand(1, 3, 224, 224).contiguous()
with torch.no_grad():
    best = fast(images)[0].softmax(0).topk(3)
labels = ImageNetInfo()
for probability, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
    print(f"{probability:.3f} {labels.index_to_description(label)}")
