"""A memory report names what holds the memory, and its first fix makes the program fit."""

import gc
import json
import re
import weakref
from collections import deque

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnn_guard
from cudnn_guard import safe_cudnn, torch_private
from cudnn_guard.diagnosis.facts import Holder, Memory
from cudnn_guard.holders import program
from cudnn_guard.holders.census import Census
from cudnn_guard.holders.shortage import Shortage
from cudnn_guard.holders.situation import Moment
from cudnn_guard.reporting import call_site, memory_text
from cudnn_guard.state import device_memory
from cudnn_guard.testing import inject

pytestmark = pytest.mark.skipif(not torch_private.CAN_READ_SAVED_TENSOR_HOOKS, reason="saved tensors cannot be read")
KIB = 2**10
SECRET = "hf_" + "a" * 30


class Net(nn.Module):
    def __init__(self, width=16, depth=6, checkpoints=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width)) for _ in range(depth)
        )
        self.gradient_checkpointing = checkpoints

    def gradient_checkpointing_enable(self):
        self.gradient_checkpointing = True

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.gradient_checkpointing else block(x)
        return x


def train(rows=512, parts=1, length=1, steps=2, kind=torch.optim.SGD, **shape):
    model = Net(**shape)
    optimizer = kind(model.parameters(), lr=0.01)
    for _ in range(steps):
        for _ in range(parts):
            (model(torch.ones(rows, length, shape.get("width", 16))).square().mean() / parts).backward()
        optimizer.step()
        optimizer.zero_grad()


def peak_of(function, **arguments):
    with inject("out_of_memory", max_bytes=2**40) as gpu:
        function(**arguments)
    return gpu.peak_bytes


def incidents_of(function, cap, **arguments):
    with inject("out_of_memory", max_bytes=int(cap)) as gpu, safe_cudnn(remedies=("host_memory",)) as guard:
        function(**arguments)
    assert gpu.fired
    return guard.incidents


def memory_of(incident):
    return incident.to_dict()["facts"]["memory"]


def names_in(incident):
    return [holder["name"] for holder in memory_of(incident)["holders"]]


def assert_it_fits(incident, before, after):
    assert after < 0.6 * before
    assert memory_of(incident)["fixes"][0]["saving"] == pytest.approx(before - after, rel=0.25)


def test_the_report_opens_with_holders_that_add_up_and_fits_the_screen(logs):
    incident, *_ = incidents_of(train, 600 * KIB, steps=1)
    memory, lines = memory_of(incident), logs[0].partition("\n\n")[0].splitlines()
    assert names_in(incident)[0] == "saved activations in model.blocks.*"
    assert "weights of Net (`model`)" in names_in(incident)
    assert lines[1].startswith(f"  Memory:  {sum(each['size'] for each in memory['holders']) / 2**20:.1f} MiB in all")
    assert memory["capacity"] == pytest.approx(600 * KIB, rel=0.5)  # what other tests have left counts on both sides
    assert "#" * 10 in lines[2] and max(map(len, lines)) <= 100 and len(lines) < 24


def test_the_batch_that_is_advised_fits():
    before = peak_of(train)
    incident, *_ = incidents_of(train, 0.6 * before)
    rows, parts = map(
        int, re.search(r"`batch_size=(\d+)` in place of 512, with `\(loss / (\d+)", incident.fix).groups()
    )
    assert rows * parts == 512
    assert_it_fits(incident, before, peak_of(train, rows=rows, parts=parts))


def test_checkpointing_is_advised_for_one_long_input_unless_it_is_on():
    long = {"rows": 1, "length": 1024, "depth": 12, "steps": 1}
    before, after = peak_of(train, **long), peak_of(train, checkpoints=True, **long)
    incident, *_ = incidents_of(train, 0.6 * before, **long)
    assert incident.fix.startswith("Call `model.gradient_checkpointing_enable()`.")
    assert_it_fits(incident, before, after)
    assert not [each for each in incidents_of(train, 0.6 * after, checkpoints=True, **long) if "checkpoint" in each.fix]


def test_an_overflow_in_backward_still_names_the_layers():
    long = {"rows": 1, "length": 1024, "depth": 12, "steps": 1}
    before = peak_of(train, **long)
    incident, *_ = incidents_of(train, 0.99 * before, **long)
    assert names_in(incident)[0] == "activations (estimated) in model.blocks.*"
    assert incident.fix.startswith("Call `model.gradient_checkpointing_enable()`.")
    assert_it_fits(incident, before, peak_of(train, checkpoints=True, **long))


def test_an_optimizer_is_named_by_its_class_and_a_leaner_one_is_advised():
    wide = {"rows": 1, "width": 64, "steps": 1}
    before = peak_of(train, kind=torch.optim.AdamW, **wide)
    incident, *_ = incidents_of(train, 0.7 * before, kind=torch.optim.AdamW, **wide)
    assert "state of AdamW (`optimizer`)" in names_in(incident)
    assert "in place of `AdamW`" in incident.fix and "batch" not in incident.fix
    assert incident.step == 0


def evaluation(grad):
    model = Net().eval()
    with torch.set_grad_enabled(grad):
        model(torch.ones(512, 16))


def test_no_grad_is_advised_at_its_line_unless_it_is_on():
    before = peak_of(evaluation, grad=True)
    incident, *_ = incidents_of(evaluation, 0.6 * before, grad=True)
    line = evaluation.__code__.co_firstlineno + 3
    assert incident.fix.startswith(f"Put `with torch.no_grad():` around the call at test_holders.py:{line},")
    assert_it_fits(incident, before, after := peak_of(evaluation, grad=False))
    assert "no_grad" not in incidents_of(evaluation, 0.6 * after, grad=False)[0].fix


class Meter:
    total = 0.0

    def update(self, value):
        self.total += value


def leaking(how):
    model, x, outputs, total, meter = Net(depth=1), torch.ones(512, 16), [], 0, Meter()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(14):
        logits = model(x)
        logits.mean().backward()
        if how == "outputs":
            outputs.append(logits.detach())
        else:
            metric = model(x).mean()  # its graph is never run backward
        if how == "sum":
            total += metric
        if how == "meter":
            meter.update(metric)
        optimizer.step()


@pytest.mark.parametrize(
    ("how", "line", "size", "cap"),
    [
        ("outputs", "outputs.append(logits.detach().cpu())", 32, 700),
        ("sum", "total += metric.item()", 128, 900),
        ("meter", "meter.update(metric.item())", 128, 900),
    ],
)
def test_what_grows_is_named_with_its_rate_and_the_line_to_write(how, line, size, cap, logs):
    incidents = incidents_of(leaking, cap * KIB, how=how)
    growth = next(filter(None, (memory_of(each)["growth"] for each in incidents)))
    assert f"`{re.match('[a-z]+', line)[0]}" in growth["holder"] and growth["unit"] == "step" and growth["left"] > 0
    assert growth["size"] == pytest.approx(size * KIB, rel=0.1)
    assert incidents[0].fix.startswith(f"Write `{line}` at test_holders.py:")
    assert line in cudnn_guard.summary().to_dict()["fix"]
    assert sum("memory keeps growing" in each for each in logs) == 1
    assert "KiB a step" in str(cudnn_guard.summary())


def test_graphs_in_nested_containers_keep_growing_once_they_are_recomputed():
    def distil():
        teacher, student, history = Net(depth=2), Net(depth=2), {"targets": []}
        optimizer = torch.optim.SGD(student.parameters(), lr=0.01)
        for _ in range(12):
            history["targets"].append(teacher(x := torch.ones(512, 16)))
            (student(x) - history["targets"][-1].detach()).square().mean().backward()
            optimizer.step()

    with inject("out_of_memory", max_bytes=1500 * KIB), safe_cudnn() as guard:
        distil()
    assert "recompute" in [each.remedy for each in guard.incidents]
    growth = next(filter(None, (memory_of(each)["growth"] for each in guard.incidents)))
    assert "`history`" in growth["holder"] and growth["size"] == pytest.approx(352 * KIB, rel=0.1)


def test_a_model_that_is_built_on_the_gpu_is_not_blamed_on_its_input():
    incident, *_ = incidents_of(Net, 600 * KIB, width=64, depth=8)
    assert names_in(incident)[0].startswith("weights of")
    assert "dispatch_model" in incident.fix and "in place of building it on the GPU" in incident.fix


def test_a_servers_cache_grows_by_the_call_and_its_keys_stay_out(logs):
    class Service:
        def __init__(self):
            self.model, self.cache = Net(depth=1).eval(), {}

        @torch.no_grad()
        def answer(self, key):
            self.cache[key] = self.model(torch.ones(512, 16))

    def serve():
        service = Service()
        for request in range(14):
            service.answer(f"{SECRET}{request}")

    incidents_of(serve, 450 * KIB)
    text = " ".join(str(cudnn_guard.summary()).split())
    assert "`service.cache` (test_holders.py:" in text and "by 32 KiB a call" in text
    assert SECRET not in " ".join(logs) + json.dumps(cudnn_guard.summary().to_dict())


def test_nothing_grows_in_a_steady_loop():
    assert not [each for each in incidents_of(train, 600 * KIB, steps=6) if memory_of(each)["growth"]]


def test_logits_and_a_key_value_cache_are_told_apart():
    def decode():
        model = nn.Sequential(nn.Embedding(512, 4), nn.Linear(4, 512))
        past_key_values = [torch.ones(32 * KIB) for _ in range(2)]
        with torch.no_grad():
            return model(torch.zeros(2, 64, dtype=torch.long)), past_key_values

    assert set(names_in(incidents_of(decode, 400 * KIB)[0])[:2]) == {"logits", "key-value cache"}


def test_the_search_runs_none_of_the_programs_code_and_keeps_nothing_alive():
    ran = []

    class Wary:
        __slots__ = ("held",)
        __class__ = __dict__ = size = property(lambda self: ran.append("property"))

        def __getattr__(self, name):
            ran.append(name)

        def __repr__(self):
            ran.append("repr")

    class WaryList(list):
        __iter__ = __len__ = __getitem__ = lambda *_: ran.append("list")

    wary, dropped = Wary(), torch.ones(2)
    wary.held = deque([WaryList([torch.ones(3)])])
    gone = weakref.ref(dropped)
    gc.disable()
    try:
        names = [each.name for each in program.search().tensors]
        del dropped
        assert gone() is None
    finally:
        gc.enable()
    assert "wary[...][...][...]" in names and "dropped" in names and not ran


def test_a_dictionary_from_locals_stays_as_it_was():
    def configure(rate):
        options = locals()
        program.search()
        return options

    assert configure(0.1) == {"rate": 0.1}


def test_nothing_is_counted_while_memory_lasts(monkeypatch):
    monkeypatch.setattr(program, "search", pytest.fail)
    with safe_cudnn() as guard:
        train(rows=2, depth=1, steps=5)
    assert not guard.incidents


def test_names_stay_text(logs):
    def hoard():
        state = Meter()
        setattr(state, f"<img src=x>\x1b[2J {SECRET}", torch.ones(64 * KIB))
        return torch.ones(64 * KIB), state

    incidents_of(hoard, 300 * KIB)
    page = cudnn_guard.summary()._repr_html_()
    assert "state.<img src=x>" in logs[0] and "&lt;img src=x&gt;" in page and "<img" not in page
    assert not [text for text in (logs[0], page) if "\x1b" in text or SECRET in text]
    assert "width:75.0%" in memory_text.chart(Memory((Holder("weights", "a", 3), Holder("other", "b", 1))))


def test_a_package_that_was_installed_into_any_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "library-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not call_site.is_users("library.model", str(tmp_path / "library" / "model.py"))
    assert call_site.is_users("train", str(tmp_path / "train.py"))


def test_the_trainers_evaluation_is_told_to_let_go_of_its_logits(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=4096, n_layer=1, n_embd=4, n_head=1, n_positions=8, use_cache=False)
    model, rows = transformers.GPT2LMHeadModel(config), torch.ones(16, 8, dtype=torch.long)

    def evaluate(**more):
        options = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=2, use_cpu=True, **more)
        data = [{"input_ids": row, "labels": row} for row in rows]
        transformers.Trainer(model, options, eval_dataset=data, compute_metrics=lambda _: {}).evaluate()

    incident, *_ = incidents_of(evaluate, 2048 * KIB)
    assert incident.fix.startswith("Give `TrainingArguments` `eval_accumulation_steps=1`")
    assert memory_of(incident)["need"] == pytest.approx(peak_of(evaluate), rel=0.25)
    assert "eval_accumulation" not in incidents_of(evaluate, 2048 * KIB, eval_accumulation_steps=7)[0].fix


@pytest.mark.parametrize(
    ("others", "cached", "advice"), [(6, 0, "Stop the other processes"), (0.5, 4, "expandable_segments:True` before")]
)
def test_other_processes_and_holes_are_counted_and_advised_on(others, cached, advice, monkeypatch):
    gib, device = 2**30, torch.device("cuda", 0)
    figures = {"memory_allocated": 2, "max_memory_allocated": 2, "memory_reserved": 2 + cached}
    for name, size in figures.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, size=size: size * gib)
    monkeypatch.setattr(device_memory, "stats_of", lambda _: device_memory.Stats(2 * gib, (2 + cached) * gib, 0, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int((6 - others - cached) * gib), 8 * gib))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0, raising=False)
    moment = Moment(None, False, False, True, 2 * gib, None, 0)
    memory = Shortage.of(Census(program.Program(), device, 0, bool), moment, 0).memory()
    assert sum(holder.size for holder in memory.holders) == (4 + others + cached) * gib
    assert memory.capacity == 8 * gib and advice in memory.fixes[0].text and memory.fixes[0].fits
