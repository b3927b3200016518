"""The same as ``robustlit evaluate``."""

import sys

from robustlit.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
