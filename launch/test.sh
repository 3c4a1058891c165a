#!/usr/bin/env bash
# Install into .venv, and run the linters, the type checker and the tests.
#
#   launch/test.sh [pytest's arguments]
#   launch/test.sh -m "not slow"     leaves out the tests that start processes or run large jobs
#
# Tests that need SLURM, Chromium or a GPU are skipped, with a note, where there is none.
# JTP_DIST_TEST_EVERYTHING=1 makes a missing SLURM or Chromium a failure.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

launch/setup.sh dev
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
lint-imports
mypy
exec pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
