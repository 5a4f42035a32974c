#!/usr/bin/env bash
# Runs the C tests of the CUDA back end on a real GPU. Each has a process and a time limit of its
# own, so that a fault or a hang costs only that test.
#
#     run_c_tests.sh FOLDER_OF_EXECUTABLES [WRAPPER...]
#
# SUITES, JOBS and SECONDS_EACH change which run, how many at once, and for how long.
set -euo pipefail
folder=$1
shift
export BALUN_TEST_GPU=1

run_one() {
  local output status=0
  output=$(timeout --signal=KILL "${SECONDS_EACH:-120}" "$@" 2>&1) || status=$?
  case $status in
    0 | 77) grep -E '^(ok|skip) ' <<<"$output" ;;
    *) printf 'FAIL  %s, status %d\n%s\n' "${*: -2}" "$status" "$(head -n 12 <<<"$output")" && false ;;
  esac
}
export -f run_one

usual='cuda_probes cuda_host cuda_variants cuda_half cuda_sizes cuda_templates cuda_random'
for suite in ${SUITES:-$usual attention scatter transposed session model}; do
  for test in $("$folder/test_$suite" --list || echo unlisted); do
    printf '%s\0' "$folder/test_$suite" "$test"
  done
done | xargs -0 -n 2 -P "${JOBS:-$(nproc)}" bash -c 'run_one "$@"' run_one "$@"
