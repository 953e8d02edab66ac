"""A script for SGLang's interpreter: its own launcher, with the key taken from the environment.

On a command line, the key could be read by every user of the machine.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    key = os.environ.pop("AREALITE_KEY")
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
