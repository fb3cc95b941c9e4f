#!/bin/bash
# A private Slurm cluster of two nodes on loopback. It needs the packages slurm-wlm, munge and
# libnss-wrapper, but no root, systemd or cgroups, and it leaves the machine's own Slurm alone.
#
#   eval "$(slurm/cluster.sh start)"    start it, and point this shell's sbatch and squeue at it
#   slurm/cluster.sh stop               cancel its jobs and stop it
#
# A second argument names the folder for its state. Jobs in the default partition, `main`, preempt
# those in `scavenge` at once, and those in `graceful` after a grace time.
#
# To imitate another site, set these for `start`:
#   NODE_NAMES="gpu-a gpu-b gpu-c"   other nodes: any number of names, which need not resolve
#   EXTRA_CONF="MaxArraySize=4"      further lines for slurm.conf
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
home=$(realpath -m "${2:-${TMPDIR:-/tmp}/lockstep-slurm-$(id -u)}")
read -ra nodes <<<"${NODE_NAMES:-127.0.0.1 127.0.0.2}"
export SLURM_CONF=$home/slurm.conf
exported=(SLURM_CONF)

fail() {
    echo "error: $*" >&2
    exit 1
}

# Runs a command until it succeeds, for at most $1 tenths of a second.
await() {
    for _ in $(seq "$1"); do
        "${@:2}" && return
        sleep 0.1
    done
    return 1
}

# The daemons that are alive. A stale file's number may since have gone to another process.
daemons() {
    for file in "$home"/*.pid; do
        [[ -s $file ]] && pid=$(<"$file") || continue
        if grep -qsFz "SLURM_CONF=$SLURM_CONF" "/proc/$pid/environ"; then echo "$pid"; fi
    done
}

is_down() { [[ -z $(daemons) ]]; }
is_idle() { [[ $(sinfo -h -p main -t idle -o %D 2>/dev/null) == "${#nodes[@]}" ]]; }
has_no_jobs() { [[ -z $(squeue -h 2>/dev/null) ]]; }

# Slurm's daemons and srun listen at the address that this machine's name stands for. Where that
# is another than 127.0.0.1, as in a container, nss_wrapper tells them that it is localhost.
keep_to_loopback() {
    [[ $(getent ahostsv4 "$(hostname)") == "127.0.0.1 "* ]] && return 0
    [[ -z $(LD_PRELOAD=libnss_wrapper.so env true 2>&1) ]] ||
        fail "$(hostname) isn't 127.0.0.1; to keep Slurm there: apt-get install libnss-wrapper"
    export LD_PRELOAD="libnss_wrapper.so${LD_PRELOAD:+ $LD_PRELOAD}" NSS_WRAPPER_HOSTNAME=localhost
    exported+=(LD_PRELOAD NSS_WRAPPER_HOSTNAME)
}

configure() {
    local ports
    read -ra ports < <(python3 -c '
import socket, sys
held = [socket.create_server(("127.0.0.1", 0)) for _ in sys.argv]
print(*(server.getsockname()[1] for server in held))' "${nodes[@]}")
    cat >"$SLURM_CONF" <<CONF
ClusterName=lockstep
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=${ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$home/munge.socket,cred_expire=5
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd-%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0
SlurmdParameters=config_overrides
EnforcePartLimits=ALL
ReturnToService=2
MessageTimeout=60
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=64 RealMemory=64000 Gres=gpu:2
$(for n in $(seq ${#nodes[@]}); do
        echo "NodeName=${nodes[n - 1]} NodeHostname=127.0.0.$n NodeAddr=127.0.0.1 Port=${ports[n]}"
    done)
PartitionName=DEFAULT Nodes=ALL MaxTime=7-0
PartitionName=main Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=scavenge
PartitionName=graceful GraceTime=120
${EXTRA_CONF:-}
CONF
    # Stand-ins, so that jobs can ask for GPUs.
    for gpu in 0 1; do ln -s /dev/null "$home/gpu$gpu"; done
    echo "Name=gpu File=$home/gpu[0-1]" >"$home/gres.conf"
}

start() {
    for program in munged slurmctld slurmd sbatch python3; do
        command -v $program >/dev/null ||
            fail "$program is missing: apt-get install --no-install-recommends slurm-wlm munge"
    done
    [[ $home =~ ^[[:alnum:]/._-]{1,80}$ ]] || fail "Slurm needs a short, plain path, not $home"
    keep_to_loopback
    if is_down; then
        [[ ! -e $home || -O $home && (-e $home/munge.key || -z $(ls -A "$home")) ]] ||
            fail "$home holds something else; name an empty folder of your own"
        rm -rf "$home"/{spool,gpu0,gpu1} # the state stays, so that no job id is used twice
        mkdir -p "$home"/{state,spool}
        chmod 700 "$home" # the socket is the only way in
        (umask 077 && head -c 128 /dev/urandom >"$home/munge.key")
        configure
        {
            munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
                --pid-file="$home/munged.pid" --log-file="$home/munged.log" \
                --seed-file="$home/munge.seed"
            slurmctld -c
            for node in "${nodes[@]}"; do slurmd -N "$node"; done
        } >"$home/start.log" 2>&1 </dev/null && await 300 is_idle || {
            stop
            fail "the cluster didn't come up; see the logs in $home"
        }
    fi
    for name in "${exported[@]}"; do printf 'export %s=%q\n' "$name" "${!name}"; done
}

stop() {
    is_down && return
    if scontrol ping >/dev/null 2>&1; then
        scancel --me || true
        await 700 has_no_jobs || true
    fi
    daemons | xargs -r kill
    await 100 is_down || daemons | xargs -r kill -KILL
}

case ${1:-} in
start | stop) "$1" ;;
*) fail "usage: $0 start|stop [folder]" ;;
esac
