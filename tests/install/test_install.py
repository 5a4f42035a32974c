"""What `cmake --install` leaves, used as a C programmer would."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize(("library", "table"), [("libbalun.so", "-D"), ("libbalun.a", "-g")])
def test_symbols_are_just_the_headers(installed, library, table):
    listing = output_of("nm", table, "--defined-only", installed / library)
    declared = re.findall(
        r"BALUN_API [^(#]*\b(balun_\w+)\(", (ROOT / "include/balun.h").read_text()
    )
    assert sorted(re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE)) == sorted(declared)


def test_the_reference_names_every_call():
    page = (ROOT / "docs/c-api.md").read_text()
    for name in re.findall(r"\b(balun_\w+)\(", (ROOT / "include/balun.h").read_text()):
        assert name in page or f"`_{name.split('_', 2)[-1]}`" in page


def test_small_and_needing_only_glibc(installed, prefix, tmp_path):
    output_of("strip", installed / "libbalun.so", "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 2_000_000
    for file in (installed / "libbalun.so", prefix / "bin/balun-run"):
        needed = re.findall(r"NEEDED.*\[(lib\w+)", output_of("readelf", "-d", file))
        assert "libc" in needed and set(needed) <= {"libc", "libm", "libdl", "libpthread"}


def test_example_builds_with_pkg_config_and_with_cmake(installed, tmp_path):
    source = ROOT / "examples/mlp.c"
    flags = output_of("pkg-config", "--cflags", "--libs", "balun").split()
    output_of("cc", "-std=c99", "-Wall", "-Werror", source, *flags, "-o", tmp_path / "shared")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(user C)\nfind_package(balun 0.1 REQUIRED)\n"
        f'add_executable(static "{source}")\ntarget_link_libraries(static balun::balun_static)\n'
    )
    output_of("cmake", "-S", tmp_path, "-B", tmp_path)
    output_of("cmake", "--build", tmp_path)
    assert "libbalun" not in output_of("readelf", "-d", tmp_path / "static")
    for program in ("shared", "static"):
        assert "y = [[4.5, 7], [0, 1]]" in output_of(tmp_path / program)
