"""`python -m ofax` is the `ofax` command, also where that is not on the PATH."""

import sys

from ofax.cli import main

if __name__ == "__main__":
    sys.exit(main())
