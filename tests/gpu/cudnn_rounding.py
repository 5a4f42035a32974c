"""Shows how eager rounds a convolution's operands while TF32 is allowed, shape by shape.

Balun rounds only where cuDNN does (src/lower/convolution.c), a rule drawn from this table.
"""

import torch
import torch.nn.functional as F

ROUNDINGS = {
    "none": lambda bits: bits,
    "ties away": lambda bits: (bits + 0x1000) & -0x2000,
    "ties even": lambda bits: (bits + 0xFFF + (bits >> 13 & 1)) & -0x2000,
    "truncated": lambda bits: bits & -0x2000,
}


def rounded(x, how):
    return ROUNDINGS[how](x.view(torch.int32)).view(torch.float32).double()


def probe(shape, filters, size, transposed=False, **options):
    groups = options.get("groups", 1)
    channels = (shape[1], filters // groups) if transposed else (filters, shape[1] // groups)
    # With 13 significant bits a quarter of the values are ties.
    x, weight = (
        (torch.randn(sizes, device="cuda").view(torch.int32) & -0x800).view(torch.float32)
        for sizes in (shape, (*channels, *[size] * (len(shape) - 2)))
    )
    convolve = getattr(F, f"conv{'_transpose' * transposed}{len(shape) - 2}d")
    eager = convolve(x, weight, **options)[:1]
    errors = {
        how: (eager - convolve(rounded(x[:1], how), rounded(weight, how), **options)).abs().max()
        for how in ROUNDINGS
    }
    best = min(errors, key=errors.get)
    kind = "transposed " * transposed
    print(f"{best:10} {errors[best]:.0e} {kind}{list(shape)} to {filters}, {size} {options or ''}")


if __name__ == "__main__":
    probe((64, 64, 256, 256), 128, 3)
    probe((128, 32, 256, 256), 64, 1)
    for batch, side in ((1, 8), (2, 24), (2, 64), (32, 56)):
        for channels, filters in (
            (3, 16),
            (3, 64),
            (8, 8),
            (16, 64),
            (33, 66),
            (64, 64),
            (256, 256),
        ):
            for size in (1, 3):
                probe((batch, channels, side, side), filters, size)
    for channels, filters in ((1, 32), (4, 32), (8, 64), (16, 16), (64, 1), (64, 4), (32, 32)):
        probe((64, channels, 128, 128), filters, 3)
    probe((64, 3, 224, 224), 64, 7, stride=2, padding=3)
    probe((32, 32, 128, 128), 96, 5, stride=2)
    for groups in (2, 8, 16, 64):
        probe((32, 64, 56, 56), 64, 3, groups=groups)
    probe((32, 64, 4096), 128, 3)
    probe((8, 32, 24, 24, 24), 64, 3)
    probe((8, 3, 24, 24, 24), 64, 3)
    probe((32, 64, 56, 56), 64, 3, transposed=True)
    probe((32, 64, 56, 56), 32, 4, transposed=True, stride=2)
    probe((32, 3, 56, 56), 16, 3, transposed=True, stride=2)
