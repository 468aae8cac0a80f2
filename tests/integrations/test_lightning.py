"""Against the real package: weights and logged metrics equal a clean run's."""

import contextlib
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from cudnn_guard.testing import inject
from tests.training import Tripwire, convnet, images, plainnet, seed

lightning = pytest.importorskip("lightning.pytorch")
torchmetrics = pytest.importorskip("torchmetrics")

from cudnn_guard.integrations.lightning import GuardCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Classifier(lightning.LightningModule):
    def __init__(self, net, wire=lambda: None):
        super().__init__()
        self.net, self.wire = net, wire
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=5)

    def step(self, batch, name):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log(f"{name}_loss", loss, on_step=False, on_epoch=True)
        self.log(f"{name}_rows", float(len(logits)), on_step=False, on_epoch=True, reduce_fx="sum")
        if name == "train":
            self.accuracy(logits, batch[1])
            self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.wire()
        return loss

    def training_step(self, batch, index):
        return self.step(batch, "train")

    def validation_step(self, batch, index):
        return self.step(batch, "val")

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def make_trainer(callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    options = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, **quiet, **options}
    return lightning.Trainer(callbacks=callbacks, accumulate_grad_batches=3, **options)


def fit(fault=None, build=convnet, precision="32-true"):
    seed()
    loader = DataLoader(TensorDataset(*images(72)), batch_size=12)
    module, callback = Classifier(build()), GuardCallback()
    trainer = make_trainer([callback] if fault else [], precision=precision)
    with fault(module) if fault else contextlib.nullcontext() as injection:
        trainer.fit(module, loader, loader)
        metrics = dict(trainer.callback_metrics)
        predictions = trainer.predict(module, loader)
    assert not fault or (injection.fired and callback.incidents and all(each.recovered for each in callback.incidents))
    return dict(module.state_dict()), metrics, predictions


def in_the_step(skip):
    def fault(module):
        module.wire = Tripwire(skip=skip)
        return contextlib.nullcontext(module.wire)

    return fault


FAULTS = {
    "forward": lambda module: inject("no_engine", layer=module.net[4]),
    "backward": lambda module: inject("no_engine", layer=module.net[0], phase="backward", step=1),
    "backward, accumulating": lambda module: Tripwire(skip=4).on(module.net[1], "backward"),
    "after logging, accumulating": in_the_step(4),
    "validation": in_the_step(7),
    "prediction": lambda module: Tripwire(skip=13).on(module.net[4]),
}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_changes_nothing(name, precision):
    torch.testing.assert_close(fit(FAULTS[name], precision=precision), fit(precision=precision), rtol=0, atol=0)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_out_of_memory(phase):
    result = fit(lambda module: Tripwire(max_batch=5, skip=1).on(module.net[4], phase), plainnet)
    torch.testing.assert_close(result, fit(build=plainnet), rtol=1e-3, atol=1e-5)


def test_giving_up_leaves_the_guard():
    module, conv, callback = Classifier(convnet()), F.conv2d, pickle.loads(pickle.dumps(GuardCallback(remedies=())))
    with inject("no_engine"), pytest.raises(RuntimeError, match="engine"):
        make_trainer([callback]).fit(module, DataLoader(TensorDataset(*images()), batch_size=6))
    assert [each.recovered for each in callback.incidents] == [False]
    assert F.conv2d is conv and "log" not in vars(module)
