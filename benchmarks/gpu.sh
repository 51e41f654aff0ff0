#!/usr/bin/env bash
# Checks and times XYZFlow on a GPU, one part at a time. No part uses the network, Prefect or MLflow.
#
#   benchmarks/gpu.sh PART [ARGUMENTS]
#
#   paths       every tuned path against float32 on the CPU
#   patchwise   every stage of the paper's student, with each loss and in float8
#   diffusion   every stage of a diffusers student, for each family and in float8
#   memory      a published model's memory against its plan; name a row, such as sdxl-lora
#   speed       Base against its targets; with XYZFLOW_TUNED_CUDA=0, plain PyTorch
#   history     the paper's history ablation, at the largest size that the time allows
#   two-calls   cifar10's FD against the images that each loss has seen; a long run, so raise LIMIT
#
# DEVICE=cpu rehearses a part. LIMIT is its time in seconds, and OUT the folder for its log. On a machine that lacks
# some of the dependencies, WHEELS names a folder of theirs.
set -euo pipefail
cd "$(dirname "$0")/.."
part=${1:-} device=${DEVICE:-cuda} out=${OUT:-runs/gpu}
shift || true

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$out" "$site/xyzflow"
ln -s "$PWD"/{api/*,flows,models,pipeline,storage} "$site/xyzflow" # this checkout, installed or not
for name in prefect mlflow; do echo "raise ModuleNotFoundError(name='$name')" >"$site/$name.py"; done
if [ -n "${WHEELS:-}" ]; then
    python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$WHEELS"/*.whl
fi
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

workers=$((($(nproc) + 3) / 4)) marker=gpu paths=tests/models/fast/test_gpu.py
if [ "$device" = cpu ]; then
    marker="not gpu" paths=tests/models/fast
fi
tests=(-m pytest -m "$marker" -n "$workers" --dist load -rfEs -v --tb=short --disable-warnings --show-capture=no)
case $part in
paths) command=("${tests[@]}" "$paths") ;;
patchwise | diffusion) command=("${tests[@]}" "tests/test_every_stage_on_a_device.py::test_$part") ;;
memory) command=(benchmarks/memory.py run --set "compute.device=$device") ;;
speed) command=(benchmarks/speed_table.py --device "$device") ;;
history) command=(benchmarks/history_ablation.py --device "$device") ;;
two-calls)
    command=(benchmarks/two_calls.py --device "$device" --workdir "$out/two-calls" --samples 2048
        --curves dmd=100,400,1600,6400 perceptual=600,9600 hinge=400,6400
        --set "generate={count: 8192, shard_size: 512, batch_size: 256}"
        --set "distill={steps: 2000, batch_size: 64, decay_steps: 2000}"
        --set "adversarial={batch_size: 60, validation_samples: 512, checkpoint_every: 1000, validate_every: 1000}")
    ;;
*) sed -n '2,/^set/s/^# \?//p' "benchmarks/$(basename "$0")" && exit 2 ;;
esac

if [ "$device" != cpu ]; then
    python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU. Install a CUDA build.")'
fi
timeout --kill-after 10 "${LIMIT:-460}" python3 "${command[@]}" "$@" 2>&1 | tee "$out/$part.log"
