"""The stored format: the kept model still opens, and whatever is damaged is refused."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import balun

KEPT = Path(__file__).parents[1] / "models"
STORED = ["model.json", "program.txt", "weights.safetensors"]
X = np.ones((4, 6), np.float32)


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model.balun")


def xxh64(data):
    """From the specification, for 32 bytes or more."""
    p1, p2, p3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
    p4, p5, mask = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5, 2**64 - 1

    def rotate(x, bits):
        return (x << bits | (x & mask) >> (64 - bits)) & mask

    def absorb(lane, word):
        return rotate(lane + word * p2, 31) * p1

    lanes, at = [p1 + p2, p2, 0, -p1], len(data) // 32 * 32
    for stripe in struct.iter_unpack("<4Q", data[:at]):
        lanes = list(map(absorb, lanes, stripe))
    total = sum(map(rotate, lanes, (1, 7, 12, 18)))
    for lane in lanes:
        total = (total ^ absorb(0, lane)) * p1 + p4
    total += len(data)
    for size, mix, bits, factor, term in (
        (8, lambda word: absorb(0, word), 27, p1, p4),
        (4, p1.__mul__, 23, p2, p3),
        (1, p5.__mul__, 11, p1, 0),
    ):
        while at + size <= len(data):
            word = int.from_bytes(data[at : (at := at + size)], "little")
            total = rotate(total ^ mix(word), bits) * factor + term
    for shift, factor in ((33, p2), (29, p3), (32, 1)):
        total = ((total ^ (total & mask) >> shift) * factor) & mask
    return total


def rewrite(folder, name, change):
    """An edit with the right checksum, as another tool might write."""
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    lines = [f"{xxh64((folder / n).read_bytes()):016x}  {n}\n" for n in STORED]
    (folder / "checksums").write_text("".join(lines))


def replacing(old, new):
    def change(data):
        assert old in data
        return data.replace(old, new, 1)

    return change


def in_header(change):
    def edit(data):
        length = struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8 : 8 + length])
        text = (change(header) or json.dumps(header)).encode()
        text += b" " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text + data[8 + length :]

    return edit


def test_format_1_keeps_opening(run):
    """Never export this model again: it stands for those that users have."""
    inputs = [KEPT / "format-1-image.npy", KEPT / "format-1-ids.npy"]
    scores, best = run(KEPT / "format-1.balun", *inputs)
    expected = np.load(KEPT / "format-1-scores.npy")
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
    assert best.tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize("name", [*STORED, "checksums"])
def test_truncated_flipped_or_missing(folder, name):
    whole = (folder / name).read_bytes()
    places = np.linspace(0, len(whole) - 2, 40, dtype=int)
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places]
    for damaged in [*(whole[:at] for at in places), *flipped]:
        (folder / name).write_bytes(damaged)
        with pytest.raises(balun.Error, match=name):
            balun.load(folder)
    (folder / name).unlink()
    with pytest.raises(balun.Invalid, match=f"cannot open {name}"):
        balun.load(folder)
    (folder / name).mkdir()
    with pytest.raises(balun.Invalid, match=f"{name} is not an ordinary file"):
        balun.load(folder)


def test_newer_format(folder):
    (folder / "model.json").write_text('{"format": 2}')
    (folder / "checksums").unlink()
    with pytest.raises(balun.Unsupported, match=r"format 2, which is newer.*Upgrade Balun"):
        balun.load(folder)


def set_field(key, value):
    return in_header(lambda header: header["_0_bias"].update({key: value}))


MANIFEST, PROGRAM, WEIGHTS = STORED
MALFORMED = [
    (MANIFEST, lambda _: b"[" * 100_000, "more than 32 deep"),
    (MANIFEST, lambda data: data + b" " * 2**20, "larger than the limit of 1 MiB"),
    (MANIFEST, replacing(b'"output0"', b""), "names 0 outputs, but the program has 1"),
    (MANIFEST, replacing(b'"sizes": {', b'"sizes": {"n": [3, 2]'), "cannot go from 3 to 2"),
    (MANIFEST, replacing(b'"sizes": {', b'"sizes": {"n": [1, 2]'), "is no axis of an input"),
    (MANIFEST, replacing(b"false", b"0"), "'tf32_matmul' must be true or false"),
    (PROGRAM, replacing(b"balun 1", b"balun 2"), "in format 2"),
    (PROGRAM, replacing(b"tanh(", b"tanh(" + b"(" * 10_000), "more than 32 deep"),
    (PROGRAM, replacing(b"tanh(", b"frobnicate("), "frobnicate"),
    (PROGRAM, replacing(b"[4, 6]", b"[2 * 2, 6]"), "integers and named sizes"),
    (PROGRAM, replacing(b"[4, 6]", b"[4000000000000, 6]"), r"at most 2\^40 elements"),
    (PROGRAM, replacing(b"\n", b"\0"), "not text"),
    (WEIGHTS, lambda data: b"\xff" * 8 + data[8:], "header is longer than the file"),
    (WEIGHTS, lambda data: data[:40], "header is longer than the file"),
    (WEIGHTS, lambda data: data[:-4], "lies outside the file"),
    (WEIGHTS, set_field("data_offsets", [-32, 0]), "lies outside the file"),
    (WEIGHTS, set_field("data_offsets", [2, 34]), "not aligned"),
    (WEIGHTS, set_field("shape", [2**62, 2**62]), r"at most 2\^40 elements"),
    (WEIGHTS, set_field("shape", [1] * 13), "more than 12 items"),
    (WEIGHTS, set_field("shape", [2, 4]), r"is f32\[2, 4\], but the program takes f32\[8\]"),
    (WEIGHTS, set_field("dtype", "C64"), "unknown element type 'C64'"),
    (WEIGHTS, in_header(lambda h: h.update(other=h["_0_bias"])), "'other' .* no input"),
    (WEIGHTS, in_header(lambda _: "[" + "0," * 2**20 + "0]"), "more than 1048576 values"),
    (WEIGHTS, in_header(lambda _: '{"a": "\\u12"}'), "expected an escape"),
]


@pytest.mark.parametrize(("name", "change", "words"), MALFORMED)
def test_malformed(folder, name, change, words):
    rewrite(folder, name, change)
    with pytest.raises(balun.Error, match=words):
        balun.load(folder)


def test_weights_from_another_writer(folder, no_compiler):
    before = balun.load(folder)(X)
    rewrite(folder, WEIGHTS, in_header(lambda h: h.update(__metadata__={"é\n": "1.5"})))
    no_compiler()
    assert (balun.load(folder)(X) == before).all()


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda kernels: flip(next(kernels.glob("*.so")), 999), r"\.so is damaged"),
        (lambda kernels: next(kernels.glob("*.so")).unlink(), r"cannot open .*\.so"),
        (lambda kernels: flip(kernels / "index", 99), "index is damaged"),
        (lambda kernels: (kernels / "index").write_bytes(b""), "index is damaged"),
        (lambda kernels: flip(kernels / "index", 0), "another version of Balun"),
        (lambda kernels: shutil.rmtree(kernels.parent), "has no kernels"),
    ],
)
def test_kernels_are_only_a_cache(folder, exported, damage, words, no_compiler):
    damage(next((folder / "kernels").iterdir()))
    loaded = balun.load(folder)
    assert loaded.kernels == "none"
    np.testing.assert_allclose(loaded(X), balun.load(exported)(X), rtol=1e-5)
    no_compiler()
    with pytest.raises(balun.Error, match=f"{words}.*C compiler"):
        balun.load(folder)


def test_recompile_loads_nothing_from_the_folder(folder, no_compiler):
    loaded = balun.load(folder, recompile=True)
    assert loaded.kernels == "none" and loaded(X).shape == (4, 3)
    no_compiler()
    assert balun.load(folder)(X).shape == (4, 3)
    with pytest.raises(RuntimeError, match="told to recompile"):
        balun.load(folder, recompile=True)(X)
