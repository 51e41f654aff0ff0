"""One module per stage, each with a `run(job)`."""
