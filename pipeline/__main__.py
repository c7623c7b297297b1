import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a user's `click.py` or `csv.py` would shadow what we import.
    if sys.path and sys.path[0] == str(Path.cwd()):
        del sys.path[0]

    from stepline.cli import main

    main(prog_name="stepline")
