"""Python imports this as it starts. Every Python, 2.7 too, must be able to read it."""

import os
import sys

if sys.version_info >= (3, 6):  # noqa: UP036
    __import__("cudnn_guard_hook").install()

# Leave sys.path as it would have been, and run the sitecustomize that this one has hidden.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this = sys.modules.pop("sitecustomize")  # Python 2 clears a module that has no reference left
__import__("sitecustomize")  # if there is none, `site` takes the ImportError to mean just that
