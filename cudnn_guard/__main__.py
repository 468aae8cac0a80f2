import sys

from cudnn_guard.cli import main

if __name__ == "__main__":
    sys.exit(main())
