"""`summary()`, `Incident.step`, and the same account at exit and from a folder of reports."""

import json

import pytest
import torch
from torch import nn

import cudnn_guard
from cudnn_guard import safe_cudnn
from cudnn_guard.cli import main
from cudnn_guard.engine import progress
from cudnn_guard.engine import summary as process
from cudnn_guard.testing import inject


def convs():
    return nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Conv1d(2, 2, 1))


def train(steps=6, **options):
    """cuDNN fails in one layer from the fourth step on."""
    student = convs()
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)

    @cudnn_guard(**options)
    def step():
        student(torch.ones(4, 2, 3)).sum().backward()
        optimizer.step()

    with inject("no_engine", layer=student[2]) as fault:
        for number in range(steps):
            fault.active = number >= 3
            step()


def test_a_quiet_process_says_nothing(logs):
    train(steps=3)
    process.at_exit()
    assert (cudnn_guard.summary().incidents, logs) == ([], [])
    assert str(cudnn_guard.summary()) == "cudnn_guard: no incidents."


def test_it_says_what_happened_when_and_at_what_cost(monkeypatch):
    now = iter([0, 1, 2, 7, 10, 13])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": staticmethod(now.__next__)}))
    train()
    summary = cudnn_guard.summary()
    (incident,), values = summary.incidents, json.loads(json.dumps(summary.to_dict()))
    assert (incident.step, incident.model) == (3, "Sequential (`student`)")
    assert (values["count"], values["exact"], values["in_use"], values["fix"]) == (
        1,
        True,
        ["disable_cudnn"],
        incident.fix,
    )
    assert values["time"]["lost"] == pytest.approx(4 + 2 * 2)
    assert "1 x cudnn_bug in 2: recovered by disable_cudnn, at step 3, in Sequential (`student`)" in str(summary)
    assert "About 8.0 s lost: 2 of 6 steps ran with a remedy, at 3.0 s each in place of 1.0 s." in str(summary)


def test_two_models_of_one_class_are_told_apart_and_the_machine_is_described_once(logs):
    teacher, student = convs(), convs()
    with inject("no_engine"), safe_cudnn() as guard, torch.no_grad():
        for model in (teacher, student):
            model(torch.ones(2, 2, 3))
    assert {each.model for each in guard.incidents} == {"Sequential (`teacher`)", "Sequential (`student`)"}
    assert {each.step for each in guard.incidents} == {None}
    full = [each for each in logs if "Fix:" in each]
    assert len(full) > 1 and sum("\nPython " in each for each in logs) == 1
    assert all(f"cudnn_guard {cudnn_guard.__version__}, torch {torch.__version__}" in each for each in full)


def test_a_step_that_was_made_outside_the_guard_is_not_called_the_first():
    model = convs()
    backward = cudnn_guard(lambda: model(torch.ones(4, 2, 3)).sum().backward())
    backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with inject("no_engine", layer=model[2]):
        backward()
    assert cudnn_guard.summary().incidents[0].step is None


def test_explain_gives_the_summary_that_was_logged_at_exit(tmp_path, logs, capsys):
    train(report_dir=tmp_path)
    process.at_exit()
    assert len(list(tmp_path.iterdir())) == 1
    assert main(["explain", str(tmp_path)]) == 0
    assert "In use:  disable_cudnn" in logs[-1]
    assert logs[-1].partition(": ")[2] in capsys.readouterr().out


@pytest.mark.parametrize("form", ["--all", "--markdown", "--json"])
def test_explain_does_not_hide_an_inexact_recovery(form, tmp_path, capsys):
    train(report_dir=tmp_path)
    model = convs()
    with inject("out_of_memory", layer=model[1], max_batch=4), safe_cudnn(report_dir=tmp_path) as guard:
        model(torch.rand(8, 2, 3)).mean().backward()
    assert not guard.incidents[-1].exact
    main(["explain", form, str(tmp_path)])
    output = " ".join(capsys.readouterr().out.split())
    assert '"exact": false' in output if form == "--json" else "Exact: No, the result changed." in output
    assert json.dumps(guard.incidents[-1].caveats[0])[1:40] in output
