"""The fine-tuning losses. `table.py` lists them, and `base.py` has what a new one implements."""
