#!/usr/bin/env bash
# One unattended run on this machine, for cron or a systemd timer. It exits with jtp-dist's own status, 0 to 3.
#
#   launch/nightly.sh MANIFEST [jtp-dist's flags]
#
# JTP_DIST_RANKS      ranks to start (default: one for each GPU, or one without any)
# JTP_DIST_RESTARTS   how often torchrun starts the ranks again after one has died (default: 1)
#
# It uses the checkout's .venv if there is one, and else the python3 on the PATH.
set -u

fail() {
    echo "error: $*" >&2
    exit 2
}

(($#)) || fail "usage: $0 MANIFEST [flags]"
python=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../.venv/bin/python
[[ -x $python ]] || python=python3
"$python" -c 'import jtp_dist' 2>/dev/null ||
    fail "$python cannot import jtp_dist. Install it in the checkout's .venv, or put its environment on the PATH."
ranks=${JTP_DIST_RANKS:-$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')} ||
    fail "$python cannot count the GPUs. Repair its torch installation, as the lines above say."
restarts=${JTP_DIST_RESTARTS:-1}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "JTP_DIST_RANKS is \"$ranks\". Give a whole number of 1 or more."
[[ $restarts =~ ^[0-9]+$ ]] || fail "JTP_DIST_RESTARTS is \"$restarts\". Give a whole number."

torchrun=()
if ((ranks > 1)); then
    torchrun=(-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node="$ranks"
        --max-restarts="$restarts")
fi

# torchrun turns every failure into 1, so the job writes its true status to this file.
JTP_DIST_STATUS_FILE=$(mktemp) || exit 3
export JTP_DIST_STATUS_FILE
trap 'rm -f "$JTP_DIST_STATUS_FILE"' EXIT

# The job gets one signal only: at a second, torchrun would exit without waiting for the ranks to save.
job="" stopping="" interrupted=""
trap 'interrupted=yes; [[ $stopping ]] || kill -TERM "$job" 2>/dev/null; stopping=yes' INT TERM HUP USR1
set -m # Start the job in its own process group, since a terminal sends Ctrl-C to a whole group.
"$python" "${torchrun[@]}" -m jtp_dist run "$@" </dev/null &
job=$!
set +m
[[ -z $stopping ]] || kill -TERM "$job"

# A signal ends `wait` early, while the job is still saving.
while true; do
    interrupted=""
    wait "$job"
    ended=$?
    [[ $interrupted ]] || break
done

((ended)) || exit 0
status=$(<"$JTP_DIST_STATUS_FILE")
exit "${status:-3}" # A job that was killed wrote no status.
