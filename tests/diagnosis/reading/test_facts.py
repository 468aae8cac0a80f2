"""What is read from tools' output and from prose."""

import pytest

from tests.diagnosis.samples import EXECUTION_FAILED, MIB, facts_in

NVIDIA_SMI = """\
| NVIDIA-SMI 535.104.05    Driver Version: 535.104.05    CUDA Version: 12.2     |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
|   0  GeForce RTX 208...  Off  | 00000000:01:00.0 Off |                  N/A |
| 30%   45C    P8    20W / 250W |   1000MiB / 11000MiB |      0%      Default |
"""
COLLECT_ENV = """\
PyTorch version: 2.1.2+cu118
CUDA used to build PyTorch: 11.8
CUDA runtime version: 12.3.107
GPU 0: NVIDIA A100-SXM4-40GB
GPU 1: Tesla T4
Nvidia driver version: 545.23.08
cuDNN version: Probably one of the following:
/usr/lib/x86_64-linux-gnu/libcudnn.so.8.9.7
"""
PIP_LIST = """\
nvidia-cuda-runtime-cu12 12.4.127
nvidia-cudnn-cu12        9.1.0.70
pytorch-lightning        2.2.1
tensorflow               2.15.0
torch                    2.5.1
"""


def setup_in(text):
    environment = facts_in(text).environment
    capabilities = [gpu.capability for gpu in environment.gpus]
    return environment.framework_version, environment.cuda_build, environment.cudnn_loaded, capabilities


def test_nvidia_smi_gives_the_drivers_cuda_and_not_the_builds():
    environment = facts_in(NVIDIA_SMI).environment
    assert (environment.driver, environment.driver_cuda, environment.cuda_build) == ("535.104.05", "12.2", None)
    assert [(gpu.capability, gpu.memory_free) for gpu in environment.gpus] == [((7, 5), 10000 * MIB)]


@pytest.mark.parametrize(
    ("text", "setup"),
    [
        (COLLECT_ENV, ("2.1.2", "11.8", None, [(8, 0), (7, 5)])),
        (f"{PIP_LIST}RuntimeError: {EXECUTION_FAILED}", ("2.5.1", "12.4", "9.1.0", [])),
        ("pytorch 1.12.1 py3.9_cuda11.3_cudnn8.3.2_0 pytorch", ("1.12.1", "11.3", "8.3.2", [])),
        ("torch1.2.0 cuda9.2.148 cudnn7.6.0 on a GTX1060", ("1.2.0", "9.2", "7.6.0", [(6, 1)])),
        ("I use PyTorch 1.4 with CUDA 11.2 on my 3070", ("1.4", None, None, [(8, 6)])),
        ("TensorFlow version: 2.3.0\nCUDA/cuDNN version: 10.1 / 7.6.5", ("2.3.0", None, "7.6.5", [])),
        ("torch.backends.cudnn.version() 90100, device cuda:9, step 3090", (None, None, "9.1.0", [])),
        ("CUDA used to build PyTorch: 10.1", (None, "10.1", None, [])),
        ("a dataset like Pascal VOC", (None, None, None, [])),
    ],
)
def test_versions_and_gpus(text, setup):
    assert setup_in(text) == setup


@pytest.mark.parametrize(
    "reply",
    [
        "Try torch 1.10.1 with CUDA 11.3.",
        "You need to upgrade to PyTorch 1.10 and cuDNN 8.2",
        "Use torch 1.10.1+cu113 instead",
        "It works for me with CUDA 11.3, and it works on an RTX 2080.",
        "cudatoolkit 11.3 fixed it",
        "Are you using an A100?",
    ],
)
def test_a_suggested_setup_is_not_the_one_that_failed(reply):
    assert setup_in(f"{EXECUTION_FAILED} with torch 1.3.0\n\n{reply}") == ("1.3.0", None, None, [])


@pytest.mark.parametrize(
    "text",
    [
        "It worked with torch 2.4.1\ntorch 2.5.0 fails",
        "after upgrading from torch 2.4.1, I now have torch 2.5.0",
        "torch 2.4.1 works, torch 2.5.0 does not",
        "pip install torch==2.5.0",
        "it does not work with torch 2.5.0",
        "torch 2.5.0\nworks on the CPU",
    ],
)
def test_the_version_that_fails_is_told_from_the_one_that_works(text):
    assert setup_in(text)[0] == "2.5.0"


@pytest.mark.parametrize(
    ("text", "cured_by", "not_cured_by"),
    [
        ("Setting torch.backends.cudnn.enabled = False fixes it.", "disable_cudnn", ()),
        ("It fails even with batch size 1.", None, ("split_batch",)),
        ("empty_cache() did nothing, but a smaller batch works", "split_batch", ("release_memory",)),
        ("Could you check if a smaller batch helps?", None, ()),
    ],
)
def test_attempts(text, cured_by, not_cured_by):
    facts = facts_in(text)
    assert (facts.cured_by, facts.not_cured_by) == (cured_by, not_cured_by)


def test_the_operation_is_the_one_nearest_to_the_error():
    text = f"Conv2d(3, 8)\nFile rnn.py, in forward\n{EXECUTION_FAILED}\ninput [9, 2, 4], block: [70000,0,0], fp16"
    operation = facts_in(text).operation
    assert (operation.kind, operation.shapes, operation.dtypes) == ("rnn", ((9, 2, 4),), ("float16",))
