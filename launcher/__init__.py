"""From a config to running processes.

`python -m` puts the working directory first on the import path, where a user's own `configs/` or `experiments/` would
hide ours. Before anything else is imported, it is replaced with the directory that this package is in.
"""

import sys
from pathlib import Path

_HOME = str(Path(__file__).absolute().parents[1])

if sys.argv[0] == "-m" and not sys.flags.safe_path:
    del sys.path[0]
    if _HOME not in sys.path:
        sys.path.insert(0, _HOME)
