#!/usr/bin/env bash
# All stages in one SLURM job, with a torchrun on each node. It exits with jtp-dist's own status, 0 to 3.
# Submit it from an environment whose python3 has jtp_dist, on a disk that every node mounts:
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=192 --time=4:00:00 launch/multinode.sbatch MANIFEST [flags]
#
# JTP_DIST_RANKS      ranks on each node (default: one for each of the job's GPUs there, or one without any)
# JTP_DIST_RESTARTS   how often torchrun starts the ranks again after one has died (default: 1)
# JTP_DIST_REQUEUES   how often the job requeues itself at its time limit (default: 10)
#
# The variables SBATCH_SIGNAL and SBATCH_NO_REQUEUE outrank the lines below, and would prevent the requeue. Unset them.
#SBATCH --job-name=jtp-dist
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
set -u

# This script runs on the first node. Its kernel picks a free port, so jobs that share the node each get their own.
port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])') || exit 2
RENDEZVOUS=$(hostname):$port
# torchrun turns every failure into 1, so the first node's ranks leave their status here.
JTP_DIST_STATUS_FILE=$(mktemp) || exit 3
export RENDEZVOUS JTP_DIST_STATUS_FILE
trap 'rm -f "$JTP_DIST_STATUS_FILE"' EXIT
echo "The nodes meet at $RENDEZVOUS." >&2

# shellcheck disable=SC2016  # Each node's shell expands this.
on_each_node='
    ((SLURM_PROCID == 0)) || unset JTP_DIST_STATUS_FILE
    exec python3 -m torch.distributed.run --nnodes="$SLURM_NTASKS" \
        --nproc-per-node="${JTP_DIST_RANKS:-${SLURM_GPUS_ON_NODE:-1}}" --max-restarts="${JTP_DIST_RESTARTS:-1}" \
        --rdzv-backend=c10d --rdzv-endpoint="$RENDEZVOUS" --rdzv-id="$SLURM_JOB_ID" \
        --rdzv-conf="is_host=$((SLURM_PROCID == 0))" -m jtp_dist run "$@"'

# scancel --signal reaches the tasks and spares this script. Signalling srun itself would kill them unsaved.
warned="" interrupted=""
trap 'interrupted=yes warned=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'interrupted=yes' TERM
# Under sbatch --export=NONE, srun would hide this script's variables from the tasks.
srun --export=ALL --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c "$on_each_node" bash "$@" &
step=$!

# A signal ends `wait` early, while the ranks are still saving.
while true; do
    interrupted=""
    wait "$step"
    ended=$?
    [[ $interrupted ]] || break
done

((ended)) || exit 0
status=$(<"$JTP_DIST_STATUS_FILE")
status=${status:-3} # Ranks that were killed left none.
if [[ $warned ]] && ((status == 3 && ${SLURM_RESTART_COUNT:-0} < ${JTP_DIST_REQUEUES:-10})); then
    echo "The time limit is near: requeuing." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
