"""``python -m balun``: the command line."""

import sys

from balun.tools.cli import main

sys.exit(main())
