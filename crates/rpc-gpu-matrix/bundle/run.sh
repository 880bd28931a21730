#!/usr/bin/env bash
# Checks and times tensor-rpc on this host's GPUs, in under 8 minutes. It needs no Rust and no network.
#
#   run.sh [--stand-in] [FOLDER]
#
# The results go to FOLDER (default: ./results), which must be empty; start with its summary.md.
# PYTHON names an interpreter that has PyTorch. --stand-in tries the script itself on a machine
# without a GPU: on the stand-in driver, with PyTorch on the CPU, and with nothing timed.
set -uo pipefail

here=$(cd "$(dirname "$0")" && pwd)
driver=real
if [[ ${1-} == --stand-in ]]; then
    driver=sim
    shift
fi
out=${1-results}
mkdir -p "$out" && out=$(cd "$out" && pwd) || exit 2
if [[ -n $(ls -A "$out") ]]; then
    echo "$out is not empty, and two runs must not mix." >&2
    exit 2
fi

# No part but the report runs beyond this many seconds from the start.
readonly END=455
readonly figures=$out/figures.jsonl
failures=0

note() { echo "$*" | tee -a "$out/summary.md"; }

# part NAME SECONDS COMMAND...: runs it for that long at most, with its output in NAME.txt.
part() {
    local name=$1 limit=$2 start=$SECONDS status=124 verdict
    shift 2
    ((limit > END - SECONDS)) && limit=$((END - SECONDS))
    if ((limit > 0)); then
        timeout --kill-after=3 "$limit" "$@" >"$out/$name.txt" 2>&1 </dev/null
        status=$?
    fi
    case $status in
    0) verdict=passed ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict="FAILED: see $name.txt" ;;
    esac
    note "- $name: $verdict ($((SECONDS - start)) s)"
    ((status == 0 || failures++))
    return $status
}

ours() {
    local name=$1 limit=$2
    shift 2
    part "bench-$name" "$limit" "$here/gpu-matrix" bench --driver $driver --results "$figures" "$@"
}

pytorch() {
    local channel=$1 limit=$2
    shift 2
    part "pytorch-$channel" "$limit" "${PYTHON-python3}" "$here/torch_rpc.py" \
        --channel "$channel" --results "$figures" "$@"
}

if [[ $driver == real ]]; then
    note "# tensor-rpc $(cat "$here/VERSION") on a real driver"$'\n'
    if ! part host 15 "$here/gpu-matrix" host; then
        cat "$out/host.txt" >&2
        exit 1
    fi
    { uname -srm; nproc; timeout 5 nvidia-smi; timeout 5 nvidia-smi topo -m; } >>"$out/host.txt" 2>&1
    conformance=() torch_device=cuda:0 largest=$((1 << 30)) largest_staged=$((256 << 20))
else
    note "# tensor-rpc $(cat "$here/VERSION") on the stand-in driver: no GPU, and nothing timed"$'\n'
    conformance=(--stand-in) torch_device=cpu largest=$((64 << 10)) largest_staged=$largest
fi

part conformance 60 "$here/cuda-conformance" ${conformance[@]+"${conformance[@]}"}
ours bare 25 --largest $largest
ours shm 40 --link shm --largest $largest
# Where TensorPipe cannot use CUDA IPC, the rival is whatever it picks by itself.
pytorch cuda_ipc 50 --device $torch_device --largest $largest ||
    pytorch default 50 --device $torch_device --largest $largest
part python 45 env PYTHONPATH="$here" "${PYTHON-python3}" "$here/python_checks.py" --device $torch_device
ours local 40 --link local --largest $largest
pytorch cuda_xth 35 --device $torch_device --largest $largest
ours tcp-no-ipc 30 --link tcp-no-ipc --largest $largest_staged
pytorch cuda_basic 40 --device $torch_device --largest $largest_staged
# The matrix gets all the time that is left, and stops early enough to print its table.
part matrix $END "$here/gpu-matrix" run --driver $driver --time-limit $((END > SECONDS + 5 ? END - SECONDS - 5 : 0))

note
tail -n 2 "$out/matrix.txt" | tee -a "$out/summary.md"
if [[ $driver == real ]]; then
    note
    timeout 5 "$here/gpu-matrix" report "$figures" 2>&1 | tee -a "$out/summary.md" || ((failures++))
fi
note $'\n'"Parts that failed: $failures. The results are in $out."
((failures == 0))
