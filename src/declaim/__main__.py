"""`python -m declaim`."""

import sys

from declaim.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
