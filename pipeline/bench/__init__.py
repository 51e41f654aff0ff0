"""`xyzflow bench`. With nothing but torch, numpy and safetensors: `python -m xyzflow.pipeline.bench`."""
