"""The mathematics. Sampling and the losses need only torch, numpy and safetensors."""
