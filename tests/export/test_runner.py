"""balun-run, on .npy files as NumPy writes them."""

import subprocess

import numpy as np
import pytest
import torch

import balun

DTYPES = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    """A model that returns its inputs: one of each type, a scalar and an empty one."""
    arrays = [np.arange(24).reshape(2, 3, 4).astype(dtype) for dtype in DTYPES]
    arrays += [np.array(2.5, "f"), np.zeros((0, 3), "f")]
    folder = tmp_path_factory.mktemp("models") / "copier"
    balun.export(lambda *xs: xs, list(map(torch.from_numpy, arrays)), folder, threads=1)
    return folder, arrays


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("endian", "<>")
def test_every_form(copier, tmp_path, run, version, order, endian):
    folder, arrays = copier
    files = [tmp_path / f"array {i}.npy" for i in range(len(arrays))]
    for path, array in zip(files, arrays, strict=True):
        with path.open("wb") as file:
            stored = np.array(array, array.dtype.newbyteorder(endian), order=order)
            np.lib.format.write_array(file, stored, version)
    for actual, array in zip(run(folder, *files), arrays, strict=True):
        np.testing.assert_array_equal(actual, array, strict=True)


def with_header(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(96)


def test_older_and_other_writers(exported, tmp_path, run):
    (expected,) = run(exported, np.zeros((4, 6), "f"))
    for header in (
        b"{'descr': '<f4', 'fortran_order': False, 'shape': (4L, 6L), }  \n",
        b'{"shape":(4,6,),"fortran_order":False,"descr":"=f4"}',
    ):
        (tmp_path / "x.npy").write_bytes(with_header(header))
        assert (run(exported, tmp_path / "x.npy")[0] == expected).all()


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((6, 4), "f"), "input 0 (input) is f32[6, 4], but the model takes f32[4, 6]"),
        (np.zeros((4, 6)), "is f64[4, 6], but the model takes f32[4, 6]"),
        (np.zeros(24, "f"), "is f32[24], but the model takes f32[4, 6]"),
        (np.zeros((4, 6), "c8"), "is <c8[4, 6], but the model takes f32[4, 6]"),
        (np.array([None]), "is |O[1], but the model takes f32[4, 6]"),
        (np.zeros(2, "f,i"), "records with fields"),
        (np.zeros((1,) * 13, "f"), "more than 12 axes"),
    ],
)
def test_wrong_array(exported, run, array, words):
    assert words in run(exported, array, fails=True)


def test_wrong_file(exported, tmp_path, run):
    path = tmp_path / "x.npy"
    assert "No such file" in run(exported, path, fails=True)
    assert "Is a directory" in run(exported, tmp_path, fails=True)
    np.savez(tmp_path / "x.npz", np.zeros(1))
    assert "numpy.savez" in run(exported, tmp_path / "x.npz", fails=True)
    np.save(path, np.zeros((4, 6), "f"))
    assert "takes 1 input (input: f32[4, 6])" in run(exported, path, path, fails=True)
    assert "cannot load the model" in run(tmp_path, path, fails=True)
    whole = path.read_bytes()
    vast = b"{'descr': '<f4', 'fortran_order': True, 'shape': (%d, 6), }"
    for contents, words in [
        (b"1,2,3\n", "not a .npy file"),
        (whole[:-1], "its data has 95 of 96 bytes"),
        (whole[:20], "truncated"),
        (whole.replace(b"\1", b"\4", 1), "version 4"),
        (whole.replace(b"(4", b"(-"), "header is damaged"),
        (with_header(b"{}"), "header lacks"),
        (with_header(vast % 10**11), "truncated"),
        (with_header(vast % 10**30), "impossibly large"),
    ]:
        path.write_bytes(contents)
        assert words in run(exported, path, fails=True)


def test_describing_timing_and_misuse(exported, tmp_path, build):
    def say(*words):
        done = subprocess.run([build / "bin/balun-run", *words], capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert "input input: f32[4, 6]\noutput output0: f32[4, 3]\n" in say(exported)[1]
    np.save(x := tmp_path / "x.npy", np.zeros((4, 6), "f"))
    status, said = say(exported, x, "--bench")
    assert status == 0 and "first run" in said and "median" in said
    assert say(exported, x, "-o", x / "out")[0] == 1
    for words in ([], [exported, x], [exported, "--fast"], [exported, "--threads", "0"], ["-o"]):
        status, said = say(*words)
        assert status == 2 and "--help" in said
