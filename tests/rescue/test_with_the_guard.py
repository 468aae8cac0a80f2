"""Faults that the guard recovers from or reports, in a run that has a Rescue."""

import pytest

from cudnn_guard import Rescue
from cudnn_guard.testing import inject
from tests.rescue.training import FORMS, Run, dying

pytestmark = pytest.mark.parametrize("form", FORMS)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_dead_context_is_saved_from_and_recognised_after_a_restart(tmp_path, logs, form, phase):
    expected = Run().train(10).outcome()
    for life, steps_to_go in enumerate([5, 0]):
        run = Run(life)
        with inject("dead_context", layer=run.model[1], phase=phase, step=steps_to_go), pytest.raises(RuntimeError):
            run.resume(tmp_path, 10, form)
        assert ("also came after 5 steps" in " ".join(logs)) == bool(life)
    assert any("gave up" in text and "step-000000005.rank-0-of-1.pt" in text for text in logs)
    resumed = Run(2).resume(tmp_path, 10, form)
    assert (resumed.start, resumed.outcome()) == (5, expected)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("fault", ["execution_failed", "out_of_memory"])
def test_recovered_step_counts_once(tmp_path, warned, form, fault, phase):
    expected = Run().train(10).outcome()
    run = Run(fault=(5, "updated"))
    with inject(fault, layer=run.model[1], phase=phase, step=2, times=1) as injection, dying():
        run.train(10, form, Rescue(tmp_path, run.objects(), every=1))
    assert injection.fired == 1
    resumed = Run(1).resume(tmp_path, 10, form)
    assert (resumed.start, resumed.outcome(), warned) == (5, expected, [])
