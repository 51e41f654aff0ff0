#!/usr/bin/env bash
# Checks every CUDA path against float32 on the CPU, then times the plain and the tuned paths.
# Arguments go to the benchmark, such as: --sizes B,L,H
set -euo pipefail
cd "$(dirname "$0")/.."

python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU. Install a CUDA build.")'
python -m pytest -m gpu tests/models/fast/test_gpu.py
XYZFLOW_TUNED_CUDA=0 python -m xyzflow.pipeline.bench --device cuda --workdir runs/bench-plain "$@"
XYZFLOW_TUNED_CUDA=1 python -m xyzflow.pipeline.bench --device cuda --workdir runs/bench-tuned "$@"
XYZFLOW_TUNED_CUDA=all python -m xyzflow.pipeline.bench --device cuda --workdir runs/bench-all "$@"
