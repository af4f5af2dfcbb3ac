import os
import sys

if __name__ == "__main__":
    # `-m` puts the user's folder first, whose `html.py` or the like would shadow Python's.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.devnull
    from pipestats.cli import main

    sys.exit(main())
