"""Times the RNN workload as cuDNN's nn.RNN runs it, with the same weights."""

import statistics

import torch
from shapes import SHAPES

from balun.tools.timing import time_on_cuda

with torch.device("cuda"), torch.no_grad():
    model, (sequence, state) = SHAPES["vanilla-rnn-hidden"].build()
    features, width = sequence.shape[2], state.shape[1]
    rnn = torch.nn.RNN(features, width)
    rnn.weight_ih_l0.copy_(model.cell.weight[:, :features])
    rnn.weight_hh_l0.copy_(model.cell.weight[:, features:])
    rnn.bias_ih_l0.copy_(model.cell.bias)
    rnn.bias_hh_l0.zero_()
    expected = model(sequence, state)


@torch.no_grad()
def call():
    return model.readout(rnn(sequence, state[None])[0])


# cuDNN rounds to TF32 here by default, which Balun may not.
torch.testing.assert_close(call(), expected, rtol=0, atol=1e-2)
print(f"nn.RNN on cuDNN: {1e3 * statistics.fmean(time_on_cuda(call)):.3f} ms")
