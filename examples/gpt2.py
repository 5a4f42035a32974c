"""Continue a text with a key-value cache. Needs `pip install transformers`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)

# generate() calls forward() once for the prompt and then once for each token, with a longer cache.
model.forward = torch.compile(model.forward, backend="balun", options={"strict": True})

prompt = tokenizer("The best thing about compilers is", return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=30, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
