"""Where the repository is, and the third-party files that some tests read."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("TEST_DATA") or ROOT.parent / "shared/data")
