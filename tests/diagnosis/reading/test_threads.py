"""Whose set-up, error and attempts a thread is taken to describe. The threads were written for this test."""

import json

import pytest

from cudnn_guard.diagnosis.reading import read_case
from cudnn_guard.diagnosis.reporter import Action
from tests.diagnosis import samples
from tests.diagnosis.samples import EXECUTION_FAILED, facts_in, findings_in

POSTS = [
    ("ann", f"It stops at once: {EXECUTION_FAILED}. My env has torch 1.2.0 and cudatoolkit 10.0."),
    ("bob", "We train on a V100 with driver 418.67. What GPU do you have?"),
    ("cy", f"Same problem here on a GTX 1080:\n{samples.OUT_OF_MEMORY}"),
    ("ann", "> We train on a V100 with driver 418.67. What GPU do you have?\n\nAn RTX 3070"),
]
ROLES = {"ann": "asker", "bob": "maintainer", "cy": "another user"}
ISSUE = [{"author": {"login": name}, "body": body} for name, body in POSTS]
THREADS = {
    "roles": "".join(f"[{ROLES[name]}]\n\n{body}\n\n" for name, body in POSTS),
    "web page": "".join(f"{name} commented on May 3, 2022\n{body}\n" for name, body in POSTS),
    "mail": "".join(f"{name} wrote:\n{body}\n" for name, body in POSTS),
    "api": json.dumps({**ISSUE[0], "title": "Crash", "comments": ISSUE[1:]}, indent=2),
}


def setup_in(text):
    environment = facts_in(text).environment
    return environment.framework_version, environment.cuda_build, environment.driver, [g.name for g in environment.gpus]


@pytest.mark.parametrize("form", THREADS)
def test_only_the_askers_posts_describe_the_failure(form):
    assert setup_in(THREADS[form]) == ("1.2.0", "10.0", None, ["RTX 3070"])
    assert findings_in(THREADS[form])[0].cause == "arch_mismatch"


@pytest.mark.parametrize(
    "sentence",
    [
        "Which one is it? An A100, or a 4090?",
        "Is that a V100 with CUDA 11.3?",
        "If it is a P100, lower the batch size.",
        "The same code runs fine on our old server with a GTX 1080 and torch 1.4.0.",
        "On a V100 with CUDA 10.2 it works.",
        "It must run with CUDA 11.1. How can I use torch 1.9?",
    ],
)
def test_what_is_asked_about_or_works_elsewhere_is_not_the_askers(sentence):
    assert setup_in(f"{EXECUTION_FAILED}\n\n{sentence}") == (None, None, None, [])


def test_a_question_about_ones_own_card_names_it():
    assert setup_in(f"{EXECUTION_FAILED}\nIs my RTX 3090 too new?")[3] == ["RTX 3090"]


@pytest.mark.parametrize(
    "thread",
    [f"What does {EXECUTION_FAILED} mean?", f"[asker]\nSee the screenshot.\n[maintainer]\nThat is {EXECUTION_FAILED}"],
)
def test_an_error_counts_wherever_it_stands_if_there_is_no_other(thread):
    assert findings_in(thread)


@pytest.mark.parametrize(
    ("text", "helped", "failed"),
    [
        ("I tried reinstalling torch and updating the driver.", [], [Action.REINSTALL, Action.UPDATE_DRIVER]),
        ("What I tried:\n- a reboot\n- unset LD_LIBRARY_PATH", [], [Action.REBOOT, Action.LIBRARY_PATH]),
        ("A batch of 2 fails in the same way.", [], [Action.SMALLER_BATCH]),
        ("I updated the driver yesterday. Now it works.", [Action.UPDATE_DRIVER], []),
        ("I haven't tried updating the driver.", [], []),
        ("Try a reboot.", [], []),
        ("If I trim the audio it works.", [Action.SMALLER_INPUT], []),
        ("[asker]\nHelp\n[maintainer]\nA reboot solved it for me.", [], []),
        ("I lowered the batch size to 6 to check.", [], [Action.SMALLER_BATCH]),
        ("It fails even though I have gradient checkpointing on.", [], [Action.CHECKPOINTING]),
        ("I train with batch size 8.", [], []),
        (samples.OUT_OF_MEMORY + " See PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", [], []),
    ],
)
def test_attempts(text, helped, failed):
    reporter = read_case(text).reporter
    assert (reporter.helped, reporter.failed) == (set(helped), set(failed))


def test_what_has_helped_the_asker_is_evidence():
    best = findings_in(f"[asker]\n{EXECUTION_FAILED}\n[asker]\nFixed by updating the driver.")[0]
    assert best.cause == "driver_mismatch"
    assert "The report says that another driver helped." in best.evidence


@pytest.mark.parametrize(
    "noise",
    [
        "### Steps to reproduce\n<!-- Give a minimal reproducible example. -->",
        "![shot](https://example.org/large-image/rtx-3090-out-of-memory.png)",
        "It is not an out of memory problem.",
        '    if "CUDA out of memory" in str(error):\n        print("CUDA out of memory, skipping")',
        '│ 7 except torch.cuda.OutOfMemoryError:\n│ 8     raise RuntimeError("CUDA out of memory, use --cpu")',
    ],
)
def test_words_that_state_nothing_change_nothing(noise):
    assert findings_in(f"{EXECUTION_FAILED}\n{noise}") == findings_in(EXECUTION_FAILED)


def test_the_release_that_trained_a_model_is_not_the_one_that_runs_it():
    warning = "Model was trained with torch 1.10.0+cu102, yours is 2.3.1+cu121. Bad things might happen."
    assert setup_in(warning)[:2] == ("2.3.1", "12.1")


def test_the_arguments_of_permute_are_no_shape():
    assert facts_in("y = x.permute(0, 3, 1, 2)").operation.shapes == ()


def test_a_later_mention_completes_a_version():
    assert setup_in(f"{EXECUTION_FAILED} with CUDA 11\ntorch 1.7.0, CUDA 11.0")[1] == "11.0"


def test_a_cure_of_something_else_does_not_lead_a_sure_cause():
    thread = f"[asker]\n{samples.NO_KERNEL_IMAGE}\n[another user]\nA smaller batch solved it."
    assert "batch" not in findings_in(thread)[0].fix
