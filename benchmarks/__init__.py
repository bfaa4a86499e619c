"""The measurements behind the manual's figures. `python -m benchmarks --help` lists them."""
