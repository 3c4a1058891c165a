#!/usr/bin/env bash
#SBATCH --job-name=jtp-dist-{{ stage }}
{% if array %}
#SBATCH --array={{ array }}
{% endif %}
#SBATCH --requeue
#SBATCH --signal=B:USR1@{{ warning_seconds }}
#SBATCH --open-mode=append
set -u

# Paths in --set and --workspace are relative to this folder.
cd {{ folder | quoted }} || exit 2

stage="" warned="" interrupted=""
trap 'interrupted=yes warned=yes; kill -USR1 "$stage" 2>/dev/null' USR1
trap 'interrupted=yes; kill -TERM "$stage" 2>/dev/null' TERM
{{ command | map("quoted") | join(" ") }}{{ ' --part="$((SLURM_ARRAY_TASK_ID + %d))"' % first_part if first_part else "" }} &
stage=$!
[[ -z $warned ]] || kill -USR1 "$stage"

# A signal ends `wait` early, while the stage is still saving.
while true; do
    interrupted=""
    wait "$stage"
    status=$?
    [[ $interrupted ]] || break
done

# 3 is a stage that saved and stopped. Above that, the signal came before it could listen.
if [[ $warned ]] && ((status >= 3)); then
    if ((${SLURM_RESTART_COUNT:-0} < {{ max_restarts }})); then
        echo "The time limit is near: requeuing." >&2
{% if array %}
        # One task's SLURM_JOB_ID is the array's own, and would requeue all of them.
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
{% else %}
        scontrol requeue "$SLURM_JOB_ID"
{% endif %}
    else
        echo "error: not finished after {{ max_restarts }} restarts. Raise --time, and submit --plan {{ plan }}." >&2
    fi
fi
exit "$status"
