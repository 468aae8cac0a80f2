"""Ways to provoke real faults on a GPU."""

import json
from pathlib import Path


def errata(directory, *operations):
    """Environment variables that block every cuDNN engine for "ConvFwd", "ConvBwdFilter" or "ConvBwdData"."""
    rules = [
        {"rule_id": "x", "operation": operation, "engine": engine, "cudnn_version_start": 8000, "cudnn_version_end": -1}
        for operation in operations
        for engine in range(100)
    ]
    path = Path(directory) / f"errata-{'-'.join(operations)}.json"
    path.write_text(json.dumps({"version": 1, "rules": rules}))
    return {"CUDNN_ERRATA_JSON_FILE": str(path)}
