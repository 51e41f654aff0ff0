"""`xyzflow bench`: speed against the limit of the hardware."""
