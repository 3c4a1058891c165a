#!/usr/bin/env bash
# Install into .venv, and run the demo under torchrun.
#
#   launch/quickstart.sh [jtp-dist's flags]
#
# JTP_DIST_RANKS sets the number of ranks (default: 2).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

launch/setup.sh
exec .venv/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${JTP_DIST_RANKS:-2}" \
    -m jtp_dist manifests/tags.yaml "$@"
