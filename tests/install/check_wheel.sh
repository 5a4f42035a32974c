#!/usr/bin/env bash
# Builds the sdist, and from it a wheel with Clang. Installs that in a new environment outside the
# checkout, and uses each part of it.
#
#     check_wheel.sh PYTHON [SOURCE]
#
# The environment borrows PyTorch from PYTHON's. SOURCE, such as an sdist or a git URL, is installed
# in place of that wheel.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export BALUN_CACHE_DIR=$work/cache PIP_DISABLE_PIP_VERSION_CHECK=1

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$1" -m venv --without-pip env
"$1" -c "$packages" >"$(env/bin/python -c "$packages")/borrowed.pth"
export PATH=$work/env/bin:$PATH

if (($# < 2)); then
  python -m pip install --quiet build scikit-build-core
  CC=clang CFLAGS=-Werror python -m build --no-isolation --outdir dist "$checkout" >log 2>&1 ||
    { cat log && exit 1; }
fi
python -m pip install --quiet "${2:-$(echo dist/*.whl)}"

# Clang compiles the kernels too.
CC=clang python - <<'END'
import sys, numpy, torch
from torch import nn

layers = nn.Conv2d(3, 8, 3, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000)
model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 3, 224, 224)
model[4].bias[7] = 99
compiled = torch.compile(model, backend="balun", options={"strict": True})
torch.testing.assert_close(compiled(x), model(x))

import balun
assert balun.__file__.startswith(sys.prefix), balun.__file__
balun.export(model, x, "model.balun", threads=2)
numpy.save("x.npy", x), numpy.save("y.npy", model(x))
END
balun export --help >/dev/null
# shellcheck disable=SC2046
cc "$checkout/examples/classify.c" -o classify \
  $(PKG_CONFIG_PATH=env/lib/pkgconfig pkg-config --cflags --libs balun)

export CC=/dev/null/missing
head -c $((224 * 224 * 3)) /dev/zero | LD_LIBRARY_PATH=env/lib ./classify model.balun | grep 'class 7,'
balun-run model.balun x.npy -o out
python -c 'import numpy as n; n.testing.assert_allclose(n.load("out/output0.npy"), n.load("y.npy"), 1e-4, 1e-4)'
echo "The installed package works."
