"""Studies: a grid of settings, trained, evaluated and reported side by side."""
