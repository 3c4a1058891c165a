#!/usr/bin/env bash
# Run all that needs a GPU, in under ten minutes and without a network, and write DIR/report.md.
#
#   launch/gpu-check.sh [DIR]     default: workspace/gpu-check in the checkout
#
# It goes on after a part that fails or takes too long, and then exits with status 1. It installs nothing.
# Where torch sees no GPU, it rehearses on the CPU at tiny sizes, and the report says so.
#
# PYTHON              an interpreter with jtp_dist's dependencies, pytest and hypothesis
#                     (default: the checkout's .venv if there is one, and else python3)
# JTP_DIST_RANKS      ranks of the main job (default: one for each GPU, and at least 2)
# JTP_DIST_SECONDS    the time for all parts (default: 560)
set -u

fail() {
    echo "error: $*" >&2
    exit 2
}

checkout=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/..
python=$checkout/.venv/bin/python
[[ -x $python ]] || python=python3
python=$(command -v "${PYTHON:-$python}") || fail "there is no ${PYTHON:-python3}. Name an interpreter in PYTHON."
python=$(realpath --no-symlinks "$python") # An environment is found by the link's own path.
seconds=${JTP_DIST_SECONDS:-560}
[[ $# -le 1 && ${1:-} != -* ]] || fail "usage: $0 [DIR]"
[[ $seconds =~ ^[1-9][0-9]*$ ]] || fail "JTP_DIST_SECONDS is \"$seconds\". Give a whole number of 1 or more."
folder=${1:-$checkout/workspace/gpu-check}
mkdir -p "$folder" || fail "cannot make $folder."
report=$(realpath "$folder")/report.md

cd "$checkout" || exit 2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') ||
    fail "$python cannot count the GPUs. Repair its torch installation, as the lines above say."
ranks=${JTP_DIST_RANKS:-$((gpus > 2 ? gpus : 2))}

title="GPU check"
sizes=(--device cuda)
examined=()
if ((gpus == 0)); then
    title="A rehearsal of the GPU check: torch sees no GPU, so this ran on the CPU, and its timings mean nothing"
    sizes=(--device cpu --quick)
    examined=(manifests/tags.yaml)
fi

# The benchmarks' caches take gigabytes, and a part that is cut short cannot remove its own.
scratch=$(mktemp -d) || exit 2
export TMPDIR=$scratch
((gpus)) || examined+=(--workspace "$scratch/doctor")
running=""
trap 'rm -rf "$scratch"' EXIT
trap 'kill -TERM $running 2>/dev/null; wait; exit 3' INT TERM HUP

printf '# %s\n' "$title" | tee "$report" || fail "cannot write $report."
outcomes=()
status=0

# part NAME PERCENT COMMAND...: the command must end within PERCENT of the whole time, counted from the start.
# So each part gets the time that those before it have left.
part() {
    local began=$SECONDS limit=$((seconds * $2 / 100 - SECONDS)) outcome
    ((limit > 0)) || limit=1
    printf '\n## %s\n\n~~~text\n$ %s\n' "$1" "${*:3}" >>"$report"
    timeout --kill-after=10 "$limit" "${@:3}" </dev/null >>"$report" 2>&1 &
    running=$!
    wait "$running"
    case $? in
    0) outcome=passed ;;
    124) outcome="FAILED: out of time" ;;
    *) outcome="FAILED: status $?" ;;
    esac
    running=""
    [[ $outcome == passed ]] || status=1
    printf '\n~~~\n' >>"$report"
    outcomes+=("| $1 | $outcome | $((SECONDS - began)) |")
    echo "$1: $outcome"
}

part doctor 15 "$python" -m jtp_dist doctor "${examined[@]}"
part kernels 30 "$python" -m pytest -q -p no:cacheprovider \
    tests/kernels/test_{pool_attention,trunk_attention,trunk_norm}.py
part torchrun 40 "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node="$ranks" \
    -m jtp_dist manifests/tags.yaml --workspace "$scratch/job"
part verify 45 "$python" -m jtp_dist verify manifests/tags.yaml --workspace "$scratch/job"
part profile 68 "$python" -m jtp_dist.bench.job_profile "${sizes[@]}"
part job 88 "$python" -m jtp_dist bench job --base jtp3 "${sizes[@]}"
part extract 100 "$python" -m jtp_dist bench extract --base hydra35 "${sizes[@]}"

printf '%s\n' "" "## Summary" "" "| Part | Outcome | Seconds |" "| --- | --- | --- |" "${outcomes[@]}" >>"$report"
echo "The report is $report"
exit "$status"
