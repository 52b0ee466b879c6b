#!/bin/bash
# Runs a sweep on this host, one trial to a GPU. The first argument lists the GPUs; the rest go to `aiayn sweep`.
#
#     launch/sweep_local.sh 0,1,2,3 experiments/table3.py --workdir=runs/table3
#
# With `cpu:0,1` in place of the list, each trial gets one of those CPU cores. Each trial logs to logs/.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: $0 DEVICES EXPERIMENT [FLAGS...]" >&2
    exit 2
fi
export DEVICES=$1 LOG
shift
sweep=("${PYTHON:-$(dirname "$0")/../.venv/bin/python}" "$(dirname "$0")/../src/main.py" sweep "$@")
LOG=logs/$(basename -- "$1" .py)

run_trial() {
    local index=${*: -1} devices confine
    IFS=, read -ra devices <<<"${DEVICES#cpu:}"
    confine=(env "CUDA_VISIBLE_DEVICES=${devices[SLOT]}")
    if [[ $DEVICES == cpu:* ]]; then
        confine=(env JAX_PLATFORMS=cpu taskset --cpu-list "${devices[SLOT]}")
    fi
    echo "Trial $index is on device ${devices[SLOT]}, and logs to ${LOG}_$index.log"
    if ! "${confine[@]}" "${@:1:$#-1}" --index="$index" >>"${LOG}_$index.log" 2>&1; then
        echo "Trial $index did not finish: $(tail -n 1 "${LOG}_$index.log")" >&2
        return 1
    fi
}
export -f run_trial

trials=$("${sweep[@]}" --print | wc -l)
mkdir -p logs
seq 0 $((trials - 1)) | xargs --max-args=1 --max-procs="$(tr , '\n' <<<"$DEVICES" | wc -l)" --process-slot-var=SLOT \
    bash -c 'run_trial "$@"' run_trial "${sweep[@]}" || exit 1
