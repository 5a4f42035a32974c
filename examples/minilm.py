"""Search sentences by meaning. Needs `pip install transformers`."""

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModel.from_pretrained(NAME)


# With dynamic=True, later batch sizes and lengths reuse the kernels of the first.
@torch.compile(backend="balun", dynamic=True, options={"strict": True})
def pooled(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    states = model(input_ids=tokens, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=1)


@torch.no_grad()
def embed(sentences: list[str]) -> torch.Tensor:
    batch = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    return pooled(batch["input_ids"], batch["attention_mask"])


documents = ["The train leaves at noon.", "Knead the dough until smooth.", "Owls hunt at night."]
questions = ["How do I bake bread?", "Which birds are nocturnal?"]
nearest = (embed(questions) @ embed(documents).T).argmax(1)
for question, index in zip(questions, nearest.tolist(), strict=True):
    print(question, "->", documents[index])
