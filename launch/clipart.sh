#!/usr/bin/env bash
# Train on real images: install Debian's openclipart-png, build a stand-in base, and run manifests/clipart.yaml.
#
#   launch/clipart.sh [jtp-dist's flags]
#
# It extracts about 5,000 images, which takes a CPU core half an hour.
# JTP_DIST_RANKS sets the number of ranks (default: 2).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

launch/setup.sh
if [[ ! -d /usr/share/openclipart/png ]]; then
    if ! command -v apt-get >/dev/null; then
        echo "error: the images are Debian's package openclipart-png, and there is no apt-get here." \
            "Unpack that package so that /usr/share/openclipart/png exists." >&2
        exit 2
    fi
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends openclipart-png
fi
base=models/siglip-standin.safetensors
[[ -f $base ]] || .venv/bin/jtp-dist make-base google/siglip-base-patch16-224 "$base"
exec .venv/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${JTP_DIST_RANKS:-2}" \
    -m jtp_dist manifests/clipart.yaml "$@"
