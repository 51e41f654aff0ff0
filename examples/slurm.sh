#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=24:00:00
#SBATCH --requeue --open-mode=append --signal=B:USR1@360

grace=300 # seconds for a checkpoint; keep the number after USR1@ a minute above it

requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID" # reaches the ranks, and not this script
    echo "The time limit is near: stopping, to go on in a new allocation."
    sleep "$grace" &
    wait -n # for the ranks or the grace period, whichever ends first
    scontrol requeue "$SLURM_JOB_ID"
}
trap requeue USR1

export MASTER_ADDR=$(hostname) MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
# In the background, since bash runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec xyzflow "$@"' xyzflow "$@" &
wait $!
