import gc

import pytest

from cudnn_guard.memory import pinned


@pytest.fixture
def nothing_pinned():
    """Guards that end in quick succession leave their spare buffers for the next one."""
    gc.collect()
    pinned.drop_spare()
