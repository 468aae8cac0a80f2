"""Facts from the live machine. Importing this package does not import torch."""

from cudnn_guard.environment.collection import collect
from cudnn_guard.environment.description import describe
from cudnn_guard.environment.ranks import rank
from cudnn_guard.environment.redaction import redact

__all__ = ["collect", "describe", "rank", "redact"]
