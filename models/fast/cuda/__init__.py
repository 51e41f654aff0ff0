"""Inference on NVIDIA GPUs: fused Triton kernels and CUDA graphs. Only `replay` imports without Triton."""
