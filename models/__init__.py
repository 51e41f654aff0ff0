"""The method, in the order of the paper: grid, schedule, context, sampling, losses and model.

Sampling and the losses need only torch, numpy and safetensors.
"""
