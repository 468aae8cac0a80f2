"""Going back to fewer slices. A rehearsal goes first, so that a size that still does not fit harms no step."""

from __future__ import annotations

from cudnn_guard.recovery import graphs, trees
from cudnn_guard.recovery.fault import Refusal, drop_tensors
from cudnn_guard.recovery.model_call import ModelCall
from cudnn_guard.recovery.scope import Scope, inside_model, is_quiet
from cudnn_guard.reporting.log import log
from cudnn_guard.slicing import sizing, slicer
from cudnn_guard.slicing.sizing import Sizing

_LOSS_COPIES = 2  # of the output, as a guess at what a loss needs


def grow(call: ModelCall, scope: Scope, size: Sizing) -> None:
    slicer.forget_layouts(call.module)
    device = sizing.device_for(call.inputs())
    for count in dict.fromkeys((1, sizing.fewer_than(size.count))):
        if _fits(call, scope, count):
            announce(type(call.module).__name__, size.count, count)
            size.relax(count, device)
            return
    size.settle(size.count, None, device)


def announce(name: str, before: int, after: int) -> None:
    how = "whole batches" if after == 1 else f"{after} slices"
    log("INFO", f"cudnn_guard: there is room again, so {name} goes from {before} slices to {how}.")


def _fits(call: ModelCall, scope: Scope, count: int) -> bool:
    try:
        snapshot = call.check_repeatable()
    except Refusal:
        return False
    try:
        with scope.experiment():
            _rehearse(call, scope, count)
    except (Exception, Refusal) as error:
        drop_tensors(error)
        return False
    else:
        return True
    finally:
        snapshot.restore(counters_too=True)
        call.random.restore()


def _rehearse(call: ModelCall, scope: Scope, count: int) -> None:
    args, kwargs = trees.copy_tree(call.arguments, trees.fresh_copy)
    with inside_model(is_quiet()):
        if count > 1:
            slicer.Slicer(count, scope, scope.settings).run(call, (args, kwargs))
            return
        outputs = trees.tensors(call.run(*args, **kwargs))
        if leaves := graphs.leaves_of(outputs):
            sizing.rehearse_backward(outputs, list(leaves.values()), _LOSS_COPIES, summed=False)
