"""The same as ``robustlit train``."""

import sys

from robustlit.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
