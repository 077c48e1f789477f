#!/usr/bin/env bash
# Trains with one task per rank, saves before the time limit, and requeues itself until the run is finished.
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --time 4:00:00 tools/slurm.sbatch CONFIG [options]
#
# The options are those of `engine train`. PYTHON names the interpreter (python3).
# UPLOAD_TIMEOUT is the seconds that the last upload, or a rank that hangs, may outlast the other ranks (3600).
# The signal comes 300 s before the limit: enough for one accumulation window, a save and its upload.
#SBATCH --job-name=engine
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Ranks end by themselves when one fails. Killing them at the first exit would cut off the last upload.
export ENGINE_STALL_FILE=$PWD/.stalled-${SLURM_JOB_ID:-$$}
rm -f "$ENGINE_STALL_FILE"
srun --kill-on-bad-exit=0 --wait="${UPLOAD_TIMEOUT:-3600}" "${PYTHON:-python3}" -m engine train "$@" --resume &
step=$!
# After a stall, a rank that is frozen never ends by itself. The others leave their status in that file.
while kill -0 "$step" 2>/dev/null; do
    [[ -s $ENGINE_STALL_FILE ]] && sleep 2 && kill -TERM "$step" 2>/dev/null
    sleep 1
done
wait "$step"
status=$?
[[ -s $ENGINE_STALL_FILE ]] && status=$(<"$ENGINE_STALL_FILE")
rm -f "$ENGINE_STALL_FILE"

# train.max_minutes or a stall, SIGUSR1 and SIGTERM. A SIGKILL, as for lack of memory, would only come again.
if ((status == 75 || status == 128 + $(kill -l USR1) || status == 128 + $(kill -l TERM))); then
    echo "Stopped with status $status. Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
