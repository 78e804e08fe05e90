"""Train a small byte-level GPT on a mesh: `python -m meshpar.demo --help`."""
