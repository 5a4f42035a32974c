"""What 200 random batch sizes and sequence lengths cost MiniLM, from an empty kernel cache."""

import os
import random
import statistics
import tempfile

import torch
from transformers import AutoModel

import balun
from balun.tools.correctness import assert_right
from balun.tools.machine import bytes_of

SHAPES, LARGEST_BATCH, LONGEST = 200, 8, 128


@torch.no_grad()
def main() -> None:
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def embed(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, attention_mask=mask).last_hidden_state

    fast = torch.compile(embed, backend="balun", dynamic=True, options={"strict": True})
    every = [(b, n) for b in range(1, LARGEST_BATCH + 1) for n in range(2, LONGEST + 1)]
    costs, binaries, resident = [], [], []
    for index, shape in enumerate(random.Random(0).sample(every, SHAPES)):
        inputs = torch.randint(30000, shape), torch.ones(shape, dtype=torch.long)
        with balun.record() as recording:
            fast(*inputs)
        costs.append(recording.compile_seconds)
        binaries.append(sum(s.report["binaries_compiled"] for s in recording.segments))
        resident.append(bytes_of("/proc/self/status", "VmRSS") / 1e6)
        if binaries[-1]:
            print(f"shape {index + 1}, {shape}: {binaries[-1]} kernels, {costs[-1]:.2f} s")
        if index % 10 == 0:
            assert_right(embed, fast, *inputs)
    print(f"{sum(map(bool, binaries))} of {SHAPES} shapes compiled, {sum(binaries)} kernels in all")
    print(f"the median new shape cost {statistics.median(costs) * 1e3:.1f} ms")
    print("resident MB after each 50:", [round(size) for size in resident[49::50]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["BALUN_CACHE_DIR"]:
        main()
