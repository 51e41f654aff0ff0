#!/bin/bash
# A Slurm of two nodes that keeps everything in the current folder. Run it in new network and UTS namespaces.
set -eu
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name on a machine whose only address is 127.0.0.1
hostname localhost
mungekey --create --keyfile="$PWD/munge.key"
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket,cred_expire=15
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
SlurmdLogFile=$PWD/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=32 Gres=gpu:4
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=32 Gres=gpu:4
PartitionName=all Nodes=one,two Default=YES
END
touch gpu{0..3}
echo "Name=gpu File=$PWD/gpu[0-3]" >gres.conf

munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munged.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N one &
slurmd -D -N two &
wait
