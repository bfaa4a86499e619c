"""`trl-ext train` for launchers: accelerate launch recipes/train.py RECIPE [--field value ...]"""

import sys

from trl_ext.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
