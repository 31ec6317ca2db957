"""`python -m dm3d_plugin` is the `dm3d` command."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
