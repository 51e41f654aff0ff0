"""Teachers turn noise and labels into trajectories."""
