"""A text-to-image run's prompts: read from files, split between training and evaluation, and embedded once."""
