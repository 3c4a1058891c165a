#!/usr/bin/env bash
# Make the checkout's .venv, and install jtp_dist there with pinned versions. A second call does nothing.
#
#   launch/setup.sh [dev]     dev adds the linters and the test tools
#
# PYTHON names the interpreter (default: python3).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

triton=3.7.1 # What a CUDA build of the pinned torch brings. A CPU build brings none, and gets this one.
python=${PYTHON:-python3}
extra=${1:-}
stamp=.venv/installed${extra:+-$extra}
wanted=$({ pwd && cat pyproject.toml launch/constraints.txt launch/setup.sh; } | cksum)

fail() {
    echo "error: $*" >&2
    exit 2
}

install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check -c launch/constraints.txt "$@"; }

[[ -z $extra || $extra == dev ]] || fail "usage: $0 [dev]"
if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit 0
fi
if [[ ! -x .venv/bin/pip ]]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "$python is not Python 3.11 or later. Install one, and name it: PYTHON=python3.12 $0"
    "$python" -m venv .venv || fail "$python cannot make an environment. On Debian and Ubuntu, install python3-venv."
fi
echo "Installing into $PWD/.venv, which takes a few minutes the first time." >&2
install torch
if [[ $(uname -sm) =~ ^Linux\ (x86_64|aarch64)$ ]] && ! .venv/bin/python -m pip show --quiet triton 2>/dev/null; then
    install "triton==$triton"
fi
install --editable ".${extra:+[$extra]}"
echo "$wanted" >"$stamp"
