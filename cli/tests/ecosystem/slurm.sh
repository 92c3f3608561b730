#!/bin/sh
# Runs a command beside a one-node Slurm, whose files go in the working folder.
#
# That Slurm trusts any caller, so it has a network of its own. It has its own process ids too, so
# that nothing outlives the command. Its daemons insist on root.
set -eu
if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi

hostname localhost
ip link set lo up
# Its look-ups fail on a host that has only 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mkdir state spool
echo CgroupPlugin=cgroup/v1 >cgroup.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/node.pid
TmpFS=$PWD
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=localhost Default=YES State=UP
END
export SLURM_CONF="$PWD/slurm.conf"
slurmctld -D -i >controller.log 2>&1 &
slurmd -D -N localhost >node.log 2>&1 &
until sinfo --noheader --format %t 2>/dev/null | grep -qx idle; do
    if grep fatal controller.log node.log; then
        exit 1
    fi
    sleep 0.2
done
"$@"
