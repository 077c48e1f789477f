#!/usr/bin/env bash
# Trains under SLURM with one launcher on each node. It saves before the time limit, and requeues itself until the run
# is finished. What follows its name goes to `engine train`:
#
#   sbatch --nodes 2 --gpus-per-node 4 --time 4:00:00 train.sbatch config.yaml
#
# PYTHON names the interpreter (python3). UPLOAD_TIMEOUT is the seconds that one node may outlast another (3600).
#
# The signal must leave time for one update, a save and its upload.
#SBATCH --signal=USR1@300
# This asks for all cores of each node. To share a node, put --cpus-per-task in its place.
#SBATCH --exclusive
#SBATCH --job-name=engine
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# This script runs on the job's first node.
endpoint=$(hostname):$((20000 + SLURM_JOB_ID % 10000))
# The launchers end by themselves. To kill them when the first one exits would cut off the last upload.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --cpu-bind=none \
    --kill-on-bad-exit=0 --wait="${UPLOAD_TIMEOUT:-3600}" \
    "${PYTHON:-python3}" -m engine train --resume \
    --nnodes="$SLURM_JOB_NUM_NODES" --endpoint="$endpoint" --job-id="$SLURM_JOB_ID" "$@"
status=$?

# In an array, one task has the id of the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
# With these the run has saved and stopped: for train.max_minutes, SIGUSR1 and SIGTERM.
if ((status == 75 || status == 128 + $(kill -l USR1) || status == 128 + $(kill -l TERM))); then
    echo "Stopped with status $status. Requeueing job $job."
    scontrol requeue "$job"
fi
exit "$status"
