"""Classify an image with a Vision Transformer. Needs `pip install transformers`."""

import torch
from transformers import AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
fast = torch.compile(model, backend="balun", options={"strict": True})

# Yours go here, as RGB scaled to [-1, 1]. This one fades from black to white.
images = torch.linspace(-1, 1, 224).expand(1, 3, 224, 224).contiguous()
with torch.no_grad():
    best = fast(pixel_values=images).logits[0].softmax(0).topk(3)
for probability, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
    print(f"{probability:.3f} {model.config.id2label[label]}")
