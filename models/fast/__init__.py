"""Speed on CPUs and GPUs. Nothing here changes a result beyond rounding, but for the 8-bit paths."""
