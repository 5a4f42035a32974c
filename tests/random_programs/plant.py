"""Shows that random programs find faults: plants one in a rewrite, builds, and runs until a find.

It works on a copy of the source, and fails if a fault goes unnoticed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SEEDS = "0:5000"
FAULTS = {  # The file in src/rewrite, what is right, and what replaces it.
    "x + 0 becomes x": ("simplify.c", "is_constant(args[1], -0.0)", "is_constant(args[1], 0)"),
    "A sum moves ahead of a product with Inf": ("presum.c", "if (axes[1 - i].count)", "if (0)"),
    "Steps with other operations count as alike": ("steps.c", "a->op != b->op ||", ""),
    "Attention looks through a flip": ("attention.c", "return same;", "return true;"),
}


def is_found(copy, file, right, wrong):
    path, build = copy / "src/rewrite" / file, copy / "build"
    source = path.read_text()
    path.write_text(source.replace(right, wrong))
    targets = ["--target", "balun_extension", "balun_simulator"]
    subprocess.run(["cmake", "--build", build, *targets], check=True, stdout=subprocess.DEVNULL)
    path.write_text(source)
    command = [sys.executable, HERE / "run.py", SEEDS, "--first", "--engines", "cpu"]
    command += ["--cache", copy / "cache"]
    environment = os.environ | {"PYTHONPATH": str(build / "python")}
    said = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout
    print(said, flush=True)
    return "shrinks" in said


def main():
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        unwanted = shutil.ignore_patterns(".*", "build", "build-*")
        shutil.copytree(ROOT, copy, dirs_exist_ok=True, ignore=unwanted)
        configure = ["cmake", "-S", copy, "-B", copy / "build", "-DCMAKE_BUILD_TYPE=Debug"]
        subprocess.run([*configure, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
        for name, fault in FAULTS.items():
            print(f"== {name}", flush=True)
            missed += [] if is_found(copy, *fault) else [name]
    return f"not found: {missed}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
