"""`check_indices=True`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import Rescue, safe_cudnn
from cudnn_guard.testing import inject
from cudnn_guard.torch_private import interception
from tests.training import Guarding, assert_identical, both_forms, images, plainnet, train, usual_step

TABLE = torch.arange(20.0).view(5, 4)
OURS = "check_indices raised this"

# A use of three indices, with the least and the greatest that it allows.
USES = {
    "embedding": (lambda i: F.embedding(i, TABLE, padding_idx=-1), 0, 4),
    "embedding with max_norm": (lambda i: F.embedding(i.int(), TABLE.clone(), max_norm=1.0), 0, 4),
    "embedding_bag": (lambda i: F.embedding_bag(i[None], TABLE), 0, 4),
    "cross_entropy": (lambda i: F.cross_entropy(TABLE[:3], i, label_smoothing=0.1), 0, 3),
    "segmentation": (lambda i: F.cross_entropy(TABLE[:, :3].reshape(1, 5, 1, 3), i.view(1, 1, 3)), 0, 4),
    "nll_loss": (lambda i: F.nll_loss(TABLE[:3], i), 0, 3),
    "multi_margin_loss": (lambda i: F.multi_margin_loss(TABLE[:3], i), 0, 3),
    "multilabel_margin_loss": (lambda i: F.multilabel_margin_loss(TABLE[0, :3], i), -1, 2),
    "ctc_loss": (lambda i: F.ctc_loss(-TABLE[:, None], F.pad(i, (0, 1), value=-1)[None], [5], [3]), 0, 3),
    "one_hot": (lambda i: F.one_hot(i, 6), 0, 5),
    "subscript": (lambda i: TABLE[:, i], -4, 3),
    "subscript after a mask": (lambda i: TABLE.view(5, 2, 2)[torch.arange(10).view(5, 2) < 3, i], -2, 1),
    "assignment": (lambda i: TABLE.clone().index_put_((i,), torch.tensor(1.0)), -5, 4),
    "gather": (lambda i: TABLE.gather(-1, i.expand(5, 3)), 0, 3),
    "index_select": (lambda i: TABLE.index_select(0, i), 0, 4),
    "scatter": (lambda i: TABLE.scatter(1, i[None], 7.0), 0, 3),
    "scatter_add_": (lambda i: TABLE.clone().scatter_add_(0, i[None], TABLE), 0, 4),
    "scatter_reduce": (lambda i: TABLE.scatter_reduce(0, i[None], TABLE, "amax"), 0, 4),
    "index_add": (lambda i: TABLE.index_add(0, i, TABLE[:3], alpha=2), 0, 4),
    "index_copy": (lambda i: TABLE.index_copy(1, i, TABLE[:, :3]), 0, 3),
    "index_fill": (lambda i: TABLE.index_fill(1, i, 0.5), -4, 3),
    "take": (lambda i: TABLE.take(i), -20, 19),
    "out": (lambda i: torch.index_select(TABLE, 0, i, out=torch.empty(0)), 0, 4),
    "max_unpool": (lambda i: F.max_unpool1d(TABLE[:1, :3], i[None], 2), 0, 5),
}


@pytest.mark.parametrize("name", USES)
def test_the_range_is_that_of_torch(name):
    use, least, greatest = USES[name]
    good = torch.tensor([greatest, least, 1])
    with safe_cudnn(check_indices=True):
        result = use(good)
        for bad in (greatest + 1, least - 1):
            with pytest.raises(IndexError, match=rf" {bad} at position \[(0, )*2(, 0)?\] .* to {greatest}\b.*{OURS}"):
                use(torch.tensor([0, 1, bad]))
    assert torch.equal(result, use(good))


@pytest.mark.parametrize("ignored", [-100, 255])
def test_what_torch_allows_passes(ignored):
    def uses():
        labels = torch.tensor([ignored, 1, 3])
        return [
            F.cross_entropy(TABLE[:3], labels, ignore_index=ignored),
            F.cross_entropy(TABLE, TABLE.softmax(1)),
            F.cross_entropy(TABLE[0], torch.tensor(3)),
            F.one_hot(labels.abs()),
            TABLE[TABLE > 3],
            TABLE[labels[:0]],
            TABLE[None, ..., [0, -1]],
            TABLE.to("meta")[labels.to("meta")].new_ones(1, device="cpu"),
            torch.vmap(lambda row, index: row.gather(0, index))(TABLE, torch.ones(5, 1).long()),
            TABLE.to_sparse().index_select(0, labels[1:]).to_dense(),
        ]

    with safe_cudnn(check_indices=True):
        result = uses()
    torch.testing.assert_close(result, uses())


@both_forms
def test_the_layer_is_named_at_any_step_and_the_next_batch_runs(form):
    model, ids = nn.Sequential(nn.Sequential(nn.Embedding(9, 4)), nn.Linear(4, 2)), torch.ones(2, 3).long()
    guarding = Guarding(form, check_indices=True)
    step = guarding.wrap(lambda ids: model(ids).sum().backward())
    with guarding.block():
        for _ in range(4):
            step(ids)
        with pytest.raises(IndexError) as raised:
            step(torch.tensor([[1, 2, 3], [4, 12, 9]]))
        step(ids)
    pattern = r"Id 12 at position \[1, 1\] .* Sequential.0.0 \(Embedding\), at .*test_indices.py:\d+.* 0 to 8. 1 more"
    assert re.match(pattern, str(raised.value))
    assert model[1].bias.grad.tolist() == [30, 30] and not guarding.incidents


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indices_that_have_passed_are_checked_again_when_they_or_the_range_change(mode):
    with safe_cudnn(check_indices=True), mode():
        ids = torch.tensor([1, 4])
        assert TABLE[ids].shape == (2, 4)
        with pytest.raises(IndexError, match=OURS):
            TABLE[:3][ids]
        ids[:1] += 7
        with pytest.raises(IndexError, match=OURS):
            TABLE[ids]


def test_a_single_label_has_no_position():
    with (
        safe_cudnn(check_indices=True),
        pytest.raises(IndexError, match="Label 4 is out of range in cross_entropy_loss"),
    ):
        F.cross_entropy(TABLE[0], torch.tensor(4))


@both_forms
def test_training_keeps_its_bits(form):
    assert_identical(train(form, check_indices=True), train())


def test_it_is_on_only_inside_a_guard_that_asks():
    def is_checked():
        with pytest.raises(IndexError) as raised:
            nn.Embedding(2, 2)(torch.tensor([2]))
        return OURS in str(raised.value)

    with safe_cudnn():
        assert not is_checked()
        with safe_cudnn(check_indices=True), safe_cudnn(), ThreadPoolExecutor(1) as pool:
            assert is_checked() and pool.submit(is_checked).result()
        assert not is_checked()
    assert not interception.indices_are_intercepted()


def test_compiled_code_still_compiles_whole():
    lookup = torch.compile(lambda ids: TABLE[ids] + F.embedding(ids, TABLE), backend="aot_eager", fullgraph=True)
    with safe_cudnn(check_indices=True):
        assert torch.equal(lookup(torch.tensor([1])), 2 * TABLE[1:2])


@both_forms
@pytest.mark.parametrize(("fault", "expected"), [("dead_context", [2, 3]), ("size_limit", [])])
def test_a_restart_after_a_dead_context_checks_until_it_has_passed_the_step(tmp_path, form, fault, expected):
    def run(failing):
        model, checked = plainnet(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        rescue = Rescue(tmp_path, {"model": model, "optimizer": optimizer}, every=2)
        start, guarding = rescue.restore(), Guarding(form, rescue=rescue)

        def step(number):
            with pytest.raises(IndexError) as raised:
                TABLE[torch.tensor([5])]
            checked.extend([number] * (OURS in str(raised.value)))
            usual_step(model, optimizer, *images())

        step = guarding.wrap(step)
        with inject(fault, step=3, times=None if failing else 0), guarding.block():
            for number in range(start, 6):
                step(number)
        return checked

    with pytest.raises(RuntimeError, match="injected"):
        run(failing=True)
    assert run(failing=False) == expected
