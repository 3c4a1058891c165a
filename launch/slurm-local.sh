#!/usr/bin/env bash
# A one-node SLURM cluster on loopback, for tests and for trying `jtp-dist submit`.
#
#   eval "$(launch/slurm-local.sh start)"   start it unless it runs, and point this shell at it
#   eval "$(launch/slurm-local.sh env)"     point another shell at it
#   launch/slurm-local.sh stop              cancel its jobs, end its daemons and remove its folder
#
# Its configuration, key, state and logs lie in one private folder. Name another as the second argument to run a
# second cluster. Debian's packages are installed if they are absent; /etc/slurm and its cluster are never used.
set -euo pipefail

folder=$(realpath -ms "${2:-${TMPDIR:-/tmp}/jtp-dist-slurm-$UID}")
marker=$folder/made-by-slurm-local
export SLURM_CONF=$folder/slurm.conf
export PATH=$PATH:/usr/sbin

fail() {
    echo "slurm-local: $*" >&2
    exit 2
}

# wait_for SECONDS COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

# A process ID may have been reused since it was recorded, so the command line must also name our folder.
alive() {
    [[ -s $folder/$1.pid ]] && grep -qszF "$folder/" "/proc/$(<"$folder/$1.pid")/cmdline"
}

ended() { ! alive "$1"; }
running() { [[ -O $folder ]] && alive munged && alive slurmctld && alive slurmd; }
node_is_idle() { [[ $(timeout 2 sinfo --noheader --format=%t 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

install_packages() {
    command -v munged >/dev/null && command -v slurmctld >/dev/null && command -v slurmd >/dev/null &&
        command -v sbatch >/dev/null && return
    local packages=(slurmctld slurmd slurm-client munge) as_root=()
    command -v apt-get >/dev/null || fail "install SLURM and MUNGE first. Debian's packages are: ${packages[*]}"
    ((UID == 0)) || as_root=(sudo)
    { "${as_root[@]}" apt-get update &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${packages[@]}"
    } >&2 || fail "could not install ${packages[*]}. Install them as root, and run this again."
}

# Print the first of two free ports, below the range that the kernel hands out.
free_ports() {
    local port
    while true; do
        port=$((20000 + 2 * (RANDOM % 5000)))
        grep -qsE "$(printf ':(%04X|%04X) ' "$port" $((port + 1)))" /proc/net/tcp /proc/net/tcp6 || break
    done
    echo "$port"
}

# write_config HOST ADDRESS
write_config() {
    local port cpus
    port=$(free_ports)
    cpus=$(getconf _NPROCESSORS_ONLN)
    cat >"$SLURM_CONF" <<CONFIG
ClusterName=local
SlurmctldHost=$1($2)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)

# A requeued job waits for its credential to expire: 120 s by default, and 5 s at the least.
AuthType=auth/munge
AuthInfo=socket=$folder/munge.socket,cred_expire=5

StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/state/slurmctld.pid
SlurmdPidFile=$folder/state/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
PlugStackConfig=$folder/plugstack.conf
MailProg=/bin/true

# No cgroups, since a container cannot create them.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=5
ReturnToService=2

SchedulerType=sched/builtin
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU

# At least eight CPUs, whatever the machine has, so that an array's tasks overlap.
SlurmdParameters=config_overrides
NodeName=local NodeHostname=$1 NodeAddr=$2 CPUs=$((cpus > 8 ? cpus : 8)) $(slurmd -C | grep -o 'RealMemory=[0-9]*')
PartitionName=local Nodes=local Default=YES MaxTime=INFINITE State=UP
CONFIG
}

# spawn NAME COMMAND...: start a daemon in its own session, so that it outlives the terminal and holds no pipe open.
spawn() {
    local name=$1
    shift
    # shellcheck disable=SC2016  # The inner shell records its own ID, which exec keeps.
    setsid --fork sh -c 'echo $$ >"$0" && exec "$@"' "$folder/$name.pid" "$@" </dev/null &>"$folder/$name.out"
}

give_up() {
    tail -n 15 "$folder"/*.out >&2
    stop
    fail "$1 The ends of the daemons' logs are above."
}

start() {
    running && return
    [[ $folder =~ ^[[:alnum:]/._-]{1,80}$ ]] ||
        fail "SLURM cannot use $folder. Name a folder of up to 80 letters, digits and /._- as the second argument."
    stop
    install_packages

    # SLURM listens either everywhere or on the address of the host's name. Where that is not loopback, the daemons
    # get a host name of their own.
    local host address rename=()
    host=$(uname -n)
    address=$(getent ahostsv4 "$host" | awk 'NR == 1 { print $1 }') || true
    if [[ $address != 127.* ]]; then
        unshare --uts true 2>/dev/null ||
            fail "$host does not resolve to loopback, so SLURM would listen on the network. Map it to 127.0.1.1" \
                "in /etc/hosts, or run this as a root that may use unshare --uts."
        host=localhost address=127.0.0.1
        rename=(unshare --uts sh -c 'hostname localhost && exec "$@"' sh)
    fi

    mkdir -m 700 "$folder"
    touch "$marker"
    mkdir "$folder/state" "$folder/spool"
    (umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
    write_config "${host%%.*}" "$address"

    # --force: munged objects to a socket that other users cannot reach, which is the point here.
    spawn munged munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
        --pid-file="$folder/state/munged.pid" --seed-file="$folder/state/munged.seed"
    wait_for 10 test -S "$folder/munge.socket" || give_up "munged did not start."
    spawn slurmctld "${rename[@]}" slurmctld -D -f "$SLURM_CONF"
    spawn slurmd "${rename[@]}" slurmd -D -N local -f "$SLURM_CONF"
    wait_for 30 node_is_idle || give_up "the node did not come up."
}

stop() {
    [[ -e $folder || -L $folder ]] || return 0
    [[ ! -L $folder && -O $folder && -f $marker ]] ||
        fail "$folder exists, and this script did not make it. Name another folder as the second argument."
    if running; then
        # A job's processes would outlive slurmd.
        { scancel --partition=local && wait_for 20 queue_is_empty; } ||
            echo "slurm-local: some jobs did not end, and their processes may remain." >&2
    fi
    local name
    for name in slurmd slurmctld munged; do
        alive "$name" || continue
        kill "$(<"$folder/$name.pid")"
        wait_for 10 ended "$name" || kill -KILL "$(<"$folder/$name.pid")"
    done
    rm -rf "$folder"
}

print_env() {
    running || fail "no cluster runs in $folder. Start one with: $0 start"
    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
}

case ${1:-} in
start)
    start
    print_env
    ;;
env) print_env ;;
stop) stop ;;
*) fail "usage: $0 start|env|stop [FOLDER]" ;;
esac
