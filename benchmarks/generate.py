"""DistilGPT2's `generate` with a key-value cache: 64 greedy tokens after a prompt of 32."""

import statistics
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from balun.tools.timing import time_interleaved

PROMPT, NEW = 32, 64
CONTENDERS: dict[str, Any] = {
    "eager": None,
    "inductor": {},
    "balun": {"backend": "balun", "options": {"strict": True}},
    "balun, frozen": {"backend": "balun", "options": {"strict": True, "freeze": True}},
}

torch._dynamo.config.recompile_limit = 64  # The contenders share Dynamo's entries for forward().
generators = {}
for name, settings in CONTENDERS.items():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if settings is not None:
        model.forward = torch.compile(model.forward, **settings)
    generators[name] = partial(
        model.generate, min_new_tokens=NEW, max_new_tokens=NEW, pad_token_id=0, do_sample=False
    )

for batch in (1, 8):
    torch.manual_seed(0)
    prompt = torch.randint(1, 50000, (batch, PROMPT))
    calls = {name: partial(generate, prompt) for name, generate in generators.items()}
    tokens = {name: call() for name, call in calls.items()}
    for name, times in time_interleaved(calls, budget=2).items():
        same = "the same tokens" if tokens[name].equal(tokens["eager"]) else "OTHER TOKENS"
        print(
            f"batch {batch}, {name}: {statistics.median(times) / NEW * 1e3:.2f} ms a step, {same}"
        )
