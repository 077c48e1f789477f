#!/usr/bin/env bash
# Trains under torchrun, restarts after a failure or a stall, and saves on SIGTERM, SIGUSR1 or Ctrl-C.
#
#   tools/torchrun.sh CONFIG [options of `engine train`]
#
#   NPROC             ranks on this machine (auto: one per GPU, or per core without GPUs)
#   NNODES            machines (1), or MIN:MAX for a job that they may leave and join. With several, run this on
#                     each, with the same ENDPOINT and JOB_ID
#   ENDPOINT          HOST:PORT on one of them, which must stay
#   JOB_ID            tells jobs at one endpoint apart (engine)
#   MAX_RESTARTS      (3). With MIN:MAX, the count begins anew after STEADY_SECONDS (300) without a failure
#   SHUTDOWN_TIMEOUT  seconds that the save after a signal may take (600)
#   PYTHON            (python3)
#
# Exits with 0 when the run is finished, 75 after train.max_minutes, 128 + the signal, or else 1.
# torchrun reads its other options from variables too: PET_LOCAL_ADDR is --local-addr.
set -u
python=${PYTHON:-python3}

if [[ ${1-} == --as-rank ]]; then
    # torchrun takes every status but 0 for a failure, and would restart a run that is out of time.
    trap : TERM INT USR1  # It signals the whole process group, so Python gets these too.
    stalled=$2/stalled-$LOCAL_RANK
    rm -f "$stalled"
    ENGINE_STALL_FILE=$stalled "$python" -m engine train "${@:3}"
    status=$?
    if ((status == 75)) && [[ ! -e $stalled ]]; then touch "$2/out-of-time" && exit 0; fi
    # To torchrun, a machine that leaves is a failure too. So it is given many restarts, and they are counted here.
    if [[ ${NNODES-} == *:* ]] && ((status != 0 && status != 138 && status != 143)); then
        failures=$2/failures-$LOCAL_RANK
        ((SECONDS >= ${STEADY_SECONDS:-300})) && : >"$failures"
        echo >>"$failures"
        if (($(wc -l <"$failures") > ${MAX_RESTARTS:-3})); then
            echo "Rank $RANK has failed $(wc -l <"$failures") times in a row, so this machine gives up." >&2
            kill -TERM "$PPID"
        fi
    fi
    exit "$status"
fi

if (($# == 0)); then
    echo "Usage: $0 CONFIG [options of engine train]" >&2
    exit 2
fi
if [[ ${NNODES:-1} == 1 ]]; then
    meeting=(--standalone)
else
    meeting=(--nnodes "$NNODES" --rdzv-backend c10d --rdzv-id "${JOB_ID:-engine}"
        --rdzv-endpoint "${ENDPOINT:?set it to HOST:PORT on one of the machines}")
fi
restarts=${MAX_RESTARTS:-3}
if [[ ${NNODES-} == *:* ]]; then
    ((restarts += 100))
    # Else the agents tell the address of rank 0 only once, and one that joins later waits for it in vain.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
fi
scratch=$(mktemp -d) || exit 1
trap 'rm -rf "$scratch"' EXIT

set -m  # In a process group of its own, torchrun gets a Ctrl-C once, from us.
TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SHUTDOWN_TIMEOUT:-600} "$python" -m torch.distributed.run "${meeting[@]}" \
    --nproc-per-node "${NPROC:-auto}" --max-restarts "$restarts" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 \
    --no-python bash "$0" --as-rank "$scratch" "$@" --resume </dev/null &
launcher=$!
set +m

signalled=0
pass_on() {
    ((signalled)) && return
    signalled=$((128 + $(kill -l "$1")))
    kill -s "$1" "$launcher"
}
trap 'pass_on TERM' TERM HUP
trap 'pass_on INT' INT
trap 'pass_on USR1' USR1

wait "$launcher"
status=$?
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done  # A signal ends `wait` early.
((signalled)) && exit "$signalled"
((status == 0)) && [[ -e $scratch/out-of-time ]] && exit 75
exit "$status"
