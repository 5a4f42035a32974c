#!/usr/bin/env bash
# Confirms and times the CUDA back end on a GPU host. It builds offline, with the host's own Python.
#
#     check.sh [STAGE...]     tests, sanitize, elementary, pytorch, sweep, half, models or bench;
#                             by default all
#
# Leaves build-gpu/gpu-check.tar.gz, and ends with a short table.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit
python=$(command -v "${PYTHON:-python3}")
build=$PWD/build-gpu
results=$build/gpu-check
export PYTHONPATH=$build/python PYTHONUNBUFFERED=1 BALUN_CACHE_DIR=$build/kernel-cache
jobs=$(nproc)

# The probes of each fact that the simulator assumes, then every variant against the interpreter.
stage_tests() {
  tests/gpu/run_c_tests.sh "$build/tests"
}

stage_sanitize() {
  local tool status=0
  for tool in memcheck racecheck; do
    SUITES='cuda_variants cuda_half' tests/gpu/run_c_tests.sh "$build/tests" \
      compute-sanitizer --error-exitcode 1 --tool $tool || status=1
  done
  return $status
}

stage_elementary() {
  BALUN_TEST_GPU=1 BALUN_TEST_EXHAUSTIVE=1 "$build/tests/test_cpu_math"
}

stage_pytorch() {
  OMP_NUM_THREADS=1 BALUN_TEST_KERNELS=1 \
    "$python" -m pytest -q -m cuda -n $((jobs < 14 ? jobs : 14)) --tb=short tests
}

sweep() {
  local file=$1
  shift
  # shellcheck disable=SC2086
  "$python" tests/gpu/sweep.py "$results/$file" "$@" ${SWEEP_FLAGS:-}
}

stage_sweep() {
  sweep sweep.jsonl
}

stage_half() {
  sweep half.jsonl --group half
}

stage_models() {
  sweep models.jsonl --group models
}

bench() {
  local file=$1
  shift
  "$build/bin/balun" bench --strict --json "$@" >>"$results/$file"
}

stage_bench() {
  local status=0
  bench bench.jsonl --jobs 5 conv2d-mish-mish densenet121-transition cumsum-reverse \
    tall-skinny-matmul tests/gpu/matmul_4096.py || status=1
  BALUN_CUDA_TIER=sm_80 bench portable.jsonl --jobs 5 --against eager || status=1
  "$python" tests/gpu/cudnn_rnn.py || status=1
  bench bench.jsonl vanilla-rnn-hidden --against eager,inductor,reduce-overhead || status=1
  return $status
}

cmake -S . -B "$build" -DPython_EXECUTABLE="$python" --log-level=WARNING >/dev/null &&
  cmake --build "$build" --parallel "$jobs" >/dev/null || exit
rm -rf "$results" && mkdir "$results"

status=0
for stage in ${*:-tests sanitize elementary pytorch sweep half models bench}; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "there is no stage '$stage': see the top of $0" >&2
    exit 2
  fi
  started=$SECONDS verdict=passed
  "stage_$stage" >"$results/$stage.txt" 2>&1 || { verdict=FAILED status=1; }
  printf '%-10s %s in %d s\n' "$stage" $verdict $((SECONDS - started)) | tee -a "$results/summary.txt"
  [ $verdict = passed ] || grep -v '^ok ' "$results/$stage.txt" | tail -n 20
  tar -czf "$build/gpu-check.tar.gz" -C "$build" gpu-check
done
[ ! -s "$results/bench.jsonl" ] || "$build/bin/balun" report "$results/bench.jsonl"
echo "The results are in build-gpu/gpu-check.tar.gz"
exit $status
