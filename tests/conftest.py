"""Where the build is, and a copy of it as `cmake --install` leaves one."""

import subprocess
from pathlib import Path

import pytest

import balun


@pytest.fixture(scope="session")
def build():
    return Path(balun._core.__file__).parents[2]


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    """Moved after the install, as an unpacked archive is."""
    root = tmp_path_factory.mktemp("installed")
    subprocess.run(["cmake", "--install", build, "--prefix", root / "first"], check=True)
    return (root / "first").rename(root / "moved")


@pytest.fixture
def installed(prefix, monkeypatch):
    """The folder of the libraries, with the environment that finds them."""
    (libraries,) = (path.parent for path in prefix.rglob("libbalun.a"))
    monkeypatch.setenv("PKG_CONFIG_PATH", str(libraries / "pkgconfig"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries), prepend=":")
    monkeypatch.setenv("CMAKE_PREFIX_PATH", str(prefix))
    return libraries
