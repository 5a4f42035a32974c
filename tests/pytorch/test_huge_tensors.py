"""Counts and addresses past 2^31, from broadcasts and from memory that is hardly touched."""

import torch
from torch.testing import assert_close

LIMIT = 2**31


def compiled(function):
    return torch.compile(function, backend="balun", options={"strict": True}, dynamic=False)


def test_position_in_a_broadcast(device):
    rows, columns = torch.zeros(2**16 + 3, 1, device=device), torch.zeros(2**15, device=device)
    rows[-2], columns[77] = 1, 2
    value, position = compiled(lambda a, b: (a + b).flatten().max(0))(rows, columns)
    assert (value, position) == (3, LIMIT + 2**15 + 77)


def test_far_addresses_are_read_and_written(device):
    memory = torch.empty(2 * LIMIT + 64, dtype=torch.uint8, device=device)
    far = memory.as_strided((5, 40), (LIMIT // 2, 1))
    values = torch.randint(100, far.shape, dtype=torch.uint8, device=device)
    far.copy_(values)

    def read(memory, places):
        rows = memory.unfold(0, 40, LIMIT // 2)
        floats = rows.float()
        return memory[places], rows + 1, rows.sum(0), rows.cumsum(0), floats @ floats.t()

    places = torch.tensor([LIMIT + 3, 2 * LIMIT + 39, -64], device=device)
    assert_close(compiled(read)(memory, places), read(memory, places), rtol=0, atol=0)
    compiled(lambda x: x.add_(7))(far)
    assert_close(far, values + 7)


def test_every_element_of_a_huge_output(cuda):
    rows = torch.randint(100, (2**16 + 3, 1), dtype=torch.uint8, device=cuda)
    columns = torch.randint(100, (2**15 + 1,), dtype=torch.uint8, device=cuda)
    assert torch.equal(compiled(torch.add)(rows, columns), rows + columns)
