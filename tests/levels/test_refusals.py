"""Where a second call would change the result, the user's error is raised as it was."""

import ctypes
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.environment import health
from cudnn_guard.testing import inject
from tests.training import ENGINE, SLICES, Guarding, Tripwire, both_forms, images, note, plainnet


def refused(step, *args, **options):
    guarding = Guarding("decorator", **options)
    with pytest.raises(RuntimeError) as caught:
        guarding(step, *args)
    assert str(caught.value) == ENGINE
    (incident,) = guarding.incidents
    assert (incident.recovered, incident.remedy) == (False, None)
    return incident


def by_data(model):
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


UPDATES = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1).step(),
    "fused adam": lambda model: torch.optim.Adam(model.parameters(), fused=True).step(),
    "through .data": by_data,
}


@pytest.mark.parametrize("update", UPDATES)
def test_never_after_an_update(update):
    model, wire, calls = plainnet(), Tripwire(), []

    def step(x, y):
        calls.append(1)
        F.cross_entropy(model(x), y).backward()
        UPDATES[update](model)
        wire()

    assert "update" in refused(step, *images()).action
    assert len(calls) == 1


def test_an_update_before_the_forward_is_made_once_and_its_line_is_named():
    model, wire = plainnet(), Tripwire()
    expected = model[0].weight.detach() * 0.9

    def step(x):
        model[0].weight.data.mul_(0.9)
        model(x)
        wire()

    line = f"test_refusals.py:{step.__code__.co_firstlineno + 1} (`model[0].weight.data.mul_(0.9)`)"
    assert line in refused(step, images()[0]).action
    assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize("learns", [False, True])
def test_never_on_a_batch_that_it_fetches(learns):
    model, wire, stem = plainnet(), Tripwire(), torch.ones(1, requires_grad=learns)
    assert "generator" in refused(lambda source: (model(source() * stem), wire()), Batches().__next__).action


def test_a_step_that_names_its_loader_loses_no_batch():
    wire, batches = Tripwire(), iter(torch.utils.data.DataLoader(range(3)))
    assert not refused(lambda: (next(batches), wire())).replayed
    assert next(batches) == 1


class Batches:
    def __init__(self):
        self.generator = torch.Generator()

    def __next__(self):
        return torch.randn(12, 3, 6, 6, generator=self.generator)


def test_a_teacher_does_not_follow_twice():
    student, teacher, wire = plainnet(), plainnet(), Tripwire()

    def step(x):
        with torch.no_grad():
            teacher[0].weight.lerp_(student[0].weight, 0.1)
        student(x)
        wire()

    assert not refused(step, images()[0]).replayed


@pytest.mark.parametrize("hidden_by", ["self", "compiling"])
def test_state_that_no_model_call_shows_advances_once(hidden_by):
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

        @cudnn_guard
        def step(self, x):
            self.norm.forward(x)
            wire()

    learner, wire = Learner(), Tripwire(skip=2, times=1)
    compiled = torch.compile(lambda x: learner.norm(x), backend="eager")
    step = learner.step if hidden_by == "self" else cudnn_guard(lambda x: (compiled(x), wire()))
    for _ in range(2):
        step(torch.randn(3, 2))
    with pytest.raises(RuntimeError, match=ENGINE):
        step(torch.randn(3, 2))
    assert learner.norm.num_batches_tracked == 3


def test_a_backward_pass_is_not_finished_from_another_forward(monkeypatch):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * int(os.environ.get("SCALE", "1"))

    model = Scaled(nn.Linear(2, 2), nn.Linear(2, 2))
    with Tripwire().on(model[0], "backward"), pytest.raises(RuntimeError, match=ENGINE), safe_cudnn() as guard:
        loss = model(torch.ones(2, 2)).sum()
        monkeypatch.setenv("SCALE", "2")
        loss.backward()
    assert "another output" in guard.incidents[0].action


def test_an_exhausted_loader_does_not_replace_the_error():
    model, wire, batches = plainnet(), Tripwire(), (images()[0] for _ in range(1))
    assert "iterator `batches`" in refused(lambda: (model(next(batches)), wire())).action


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", [lambda b: b["x"].div_(255), lambda b: b.update(y=b["y"] - 1), lambda b: b.pop("y")])
def test_never_on_changed_arguments(change, inference):
    model, wire = plainnet(), Tripwire()
    with torch.inference_mode(inference):
        x, y = images()
        assert not refused(lambda batch: (change(batch), model(batch["x"]), wire()), {"x": x, "y": y}).recovered


def test_a_whole_epoch_is_called_again_only_before_its_first_update():
    model, wire, guarding = plainnet(), Tripwire(times=1), Guarding("decorator")
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.1), [images() for _ in range(3)]
    heard = []

    def epoch():
        for x, y in batches:
            loss = F.cross_entropy(model(x), y)
            wire()
            loss.backward()
            optimizer.step()
            note(heard, len(guarding.incidents))

    guarding(epoch)
    assert heard == [1, 1, 1]
    wire.times, wire.skip = 2, 1
    assert not refused(epoch).replayed


@pytest.mark.filterwarnings("ignore:Detected call")
def test_state_is_rolled_back():
    optimizer, wire = torch.optim.SGD([torch.zeros(1)], lr=1.0), Tripwire()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    cudnn_guard(lambda: (scheduler.step(), wire()), state=[scheduler])()
    assert wire.fired and scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.5]


@both_forms
@pytest.mark.parametrize(
    "error", [ValueError(ENGINE), RuntimeError("shapes differ"), KeyboardInterrupt(), StopIteration()]
)
def test_unrelated_errors_pass_untouched(form, error):
    class Raises(nn.Module):
        def forward(self):
            calls.append(1)
            raise error

    calls, guarding = [], Guarding(form)
    with pytest.raises(type(error)) as caught:
        guarding(lambda: Raises()())
    assert caught.value is error and not hasattr(error, "__notes__")
    assert (len(calls), guarding.incidents) == (1, [])


def test_the_users_own_error_in_a_second_call_is_theirs():
    wire = Tripwire(times=1)
    with pytest.raises(ZeroDivisionError):
        cudnn_guard(lambda: wire() or 1 / 0)()


@both_forms
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_dead_context_gets_no_retry(form, phase):
    model, guarding = plainnet(), Guarding(form)
    with inject("dead_context", layer=model[4], phase=phase) as fault, pytest.raises(RuntimeError) as caught:
        guarding(lambda: model(images()[0]).sum().backward())
    (incident,) = guarding.incidents
    assert (fault.fired, incident.cause, incident.remedy) == (1, "bad_index", None)
    assert "check_indices" in caught.value.__notes__[0]


def test_nothing_is_retried_or_launched_during_a_capture(monkeypatch):
    monkeypatch.setattr(health, "is_capturing", lambda: True)
    monkeypatch.setattr(health, "_launch", lambda device: pytest.fail("a kernel was launched"))
    model, guarding = plainnet(), Guarding("decorator")
    with inject("no_engine") as fault, pytest.raises(RuntimeError):
        guarding(lambda: model(images()[0]))
    assert fault.fired == 1 and "captured" in guarding.incidents[0].action


@both_forms
@pytest.mark.parametrize(
    ("remedies", "fault"),
    [((), "no_engine"), (("split_batch",), "no_engine"), (("release_memory", "disable_cudnn"), "out_of_memory")],
)
def test_only_allowed_remedies_are_used(form, remedies, fault):
    model, guarding = plainnet(), Guarding(form, remedies=remedies)
    with inject(fault, layer=model[0], max_batch=4) as injection:
        with safe_cudnn():  # what worked under other options is not applied either
            model(images()[0])
        injection.fired = 0
        with pytest.raises(RuntimeError, match="injected"):
            guarding(lambda: model(images()[0]))
    assert [incident.recovered for incident in guarding.incidents] == [False]
    assert remedies or injection.fired == 1


@both_forms
def test_an_error_that_the_host_catches_is_still_reported(form):
    model, guarding = plainnet(), Guarding(form)

    def serve():
        try:
            return model(images()[0])
        except torch.cuda.OutOfMemoryError:
            return "busy"

    with inject("out_of_memory", layer=model[0]):
        assert guarding(serve) == "busy"
    assert [incident.cause for incident in guarding.incidents] == ["out_of_memory"]


def test_memory_is_released_first_where_it_may_be_the_cause(monkeypatch):
    wire = Tripwire(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(wire, "times", wire.fired))
    model = plainnet()
    with wire.on(model[0]), safe_cudnn() as guard:
        model(images()[0])
    assert [(each.remedy, each.cause) for each in guard.incidents] == [("release_memory", "out_of_memory")]


class Extension(nn.Linear):
    """It calls native code that the guard knows nothing of, and that has too little memory for a large batch."""

    def __init__(self):
        super().__init__(4, 4)
        self.launch = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_char_p)(("PyErr_SetString", ctypes.pythonapi))
        self.succeed = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
            ("PyObject_HasAttrString", ctypes.pythonapi)
        )

    def forward(self, x):
        kernel = self.launch if len(x) > 4 else self.succeed
        kernel(torch.cuda.OutOfMemoryError, b"CUDA out of memory.")
        return super().forward(x)


def test_native_code_is_called_again_only_if_it_is_what_has_failed():
    model, x = nn.Sequential(Extension()), torch.randn(8, 4)
    with torch.no_grad():
        with safe_cudnn(remedies=SLICES) as guard:
            output = model(x)
        assert [incident.remedy for incident in guard.incidents] == ["split_batch"]
        torch.testing.assert_close(output, torch.cat([model(part) for part in x.chunk(2)]))
        succeed, wire = model[0].succeed, Tripwire()
        assert "would repeat" in refused(lambda: (succeed(int, b"real"), wire())).action
