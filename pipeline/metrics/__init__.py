"""How near generated images come to real ones. Import the module that you need: some are slow to load."""
