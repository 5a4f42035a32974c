"""Faults as a PyTorch user meets them. tests/c/test_faults.c has the rest."""

import os
import re
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import balun

PATIENCE_SECONDS = 120
ODD_NAME = 'it\'s "Größe" $(false); 試'

# It holds a pipe open, and so does its child, until the file `go` appears.
HANGING = """#!/bin/sh
root=${0%/*}
[ "$1" = --version ] || [ -e "$root/go" ] || {
  exec 9>"$root/pipe"
  (touch "$root/started"; until [ -e "$root/go" -o ! -e "$root" ]; do sleep 0.05; done) &
  wait
}
exec cc "$@"
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / ODD_NAME
    (root / "temporary").mkdir(parents=True)
    monkeypatch.setenv("BALUN_CACHE_DIR", str(root / "cache"))
    monkeypatch.setenv("TMPDIR", str(root / "temporary"))
    return root


@pytest.fixture
def compilers_ended(root, monkeypatch):
    """Makes the compiler hang, and gives the test of whether all its processes have gone."""
    compiler = root / "my cc"
    compiler.write_text(HANGING)
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    os.mkfifo(root / "pipe")
    with open(os.open(root / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        yield lambda: pipe.read(1) == b""
    (root / "go").touch()


def compiled(function, **options):
    return torch.compile(function, backend="balun", options={"strict": True}, **options)


def with_export(root):
    def run(x):
        balun.export(nn.Hardtanh(), (x,), root / "model", threads=[1])
        return torch.from_numpy(balun.load(root / "model")(x))

    return run


@pytest.mark.parametrize("way", ["compile", "export"])
def test_ctrl_c_ends_a_compile_and_the_next_call_works(root, compilers_ended, way):
    fast = compiled(nn.Hardtanh()) if way == "compile" else with_export(root)
    x = torch.randn(5)

    def press():
        wait_until((root / "started").exists)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(x)
    finally:
        signal.signal(signal.SIGINT, before)
    wait_until(compilers_ended)
    (root / "go").touch()
    assert torch.equal(fast(x), x.clamp(-1, 1))
    assert not list((root / "temporary").glob("balun-*"))


def test_a_cache_that_others_can_write_to_costs_only_a_warning(root):
    folder = root / "cache" / f"kernels-{os.geteuid()}"
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="another user"):
        assert compiled(torch.neg)(torch.ones(3)).eq(-1).all()
    assert not list(folder.iterdir())


def succeeds_in_a_child(function):
    """Its comparisons must not use PyTorch's threads, which do not survive a fork."""
    child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE_SECONDS)
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return lambda: os.waitpid(child, 0)[1] == 0


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_runs_on_several_threads_and_in_a_data_loader(two_threads):
    fast, x = compiled(torch.neg, dynamic=True), torch.ones(1 << 20)
    assert fast(x).eq(-1).all()
    assert succeeds_in_a_child(lambda: (fast(x).numpy() == -1).all())()
    sizes = [1 << 20, 7, 1 << 19, 300]
    loader = torch.utils.data.DataLoader(
        sizes,
        batch_size=None,
        collate_fn=lambda size: fast(torch.ones(size)),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=PATIENCE_SECONDS,
    )
    assert [y.sum().item() for y in loader] == [-size for size in sizes]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_compiles(root, compilers_ended):
    fast, x = compiled(torch.neg), torch.ones(5)
    thread = threading.Thread(target=fast, args=(x,))
    thread.start()
    wait_until((root / "started").exists)
    succeeded = succeeds_in_a_child(lambda: fast(x).eq(-1).all())
    (root / "go").touch()
    thread.join()
    assert succeeded()


NAMES = ['zz"); abort(); /*', "zz\n#include <x>", "zz $(id) `id` -o", "zz%n%s", "zzé試", "zz\\"]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Identity() for name in NAMES})
        for index, name in enumerate(NAMES):
            self.layers[name].register_parameter(name, nn.Parameter(torch.full((4,), index + 1.0)))

    def forward(self, zz_größe, zz__asm__):
        for layer in self.layers.values():
            for weight in layer.parameters():
                zz_größe = zz_größe * weight + zz__asm__
        return zz_größe


def test_names_reach_neither_source_nor_command_line(root, monkeypatch, build):
    compiler = root / "my cc"
    compiler.write_text('#!/bin/sh\necho "$@" >>"$0.log"\ntee -a "$0.log" | cc "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    model, x, y = Named().requires_grad_(False), torch.randn(3, 4), torch.randn(4)
    assert torch.equal(compiled(model, dynamic=True)(x, y), model(x, y))

    folder = root / f"zz {NAMES[2]}.balun"
    balun.export(
        model,
        (x, y),
        folder,
        axes={"zz_gr__e": {0: torch.export.Dim("zz_system", max=4)}},
        threads=[1],
    )
    assert np.array_equal(balun.load(folder)(x, y), model(x, y).numpy())
    files = [root / "zz x'.npy", root / 'zz y".npy']
    for file, value in zip(files, (x, y), strict=True):
        np.save(file, value.numpy())
    out = root / "zz öut"
    subprocess.run([build / "bin/balun-run", folder, *files, "-o", out], check=True)
    (result,) = out.iterdir()
    assert np.array_equal(np.load(result), model(x, y).numpy())

    log = (root / "my cc.log").read_text().replace(str(root), "")
    assert log.count("typedef struct Args") >= 2
    assert not re.search("zz|größe|layers_", log)
