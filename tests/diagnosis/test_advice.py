"""The first fix suits the person who asks. The reports were written for this test."""

import pytest

from tests.diagnosis import samples
from tests.diagnosis.samples import EXECUTION_FAILED, NO_ENGINE, NO_KERNEL_IMAGE, NOT_SUPPORTED, findings_in

OOM = f"torch.OutOfMemoryError: {samples.OUT_OF_MEMORY}"
OLD_OOM = "CUDA out of memory. (GPU 0; 8 GiB total capacity; 7 GiB already allocated; 9 MiB free)"
NO_CUDNN_8 = "Could not load library libcudnn_ops_infer.so.8. Error: libcudnn_ops_infer.so.8: cannot open shared object"
NO_CUDNN_9 = "Unable to load any of {libcudnn_ops.so.9.1, libcudnn_ops.so.9}"
MIXED = "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH"
NEW_CARD = f"{NO_KERNEL_IMAGE}\nRTX 5070, torch 2.4.0+cu124"
BAD_ID = "Assertion `srcIndex < srcSelectDimSize` failed."
RUN = "Start the program with `cudnn-guard run"


def frames(*places):
    """A traceback through these files and functions, which ends in a lack of memory."""
    lines = (
        f'  File "/env/{path}", line 9, in {name}\n    x = f(x)' for path, name in zip(*[iter(places)] * 2, strict=True)
    )
    return "\n".join(("Traceback (most recent call last):", *lines, OOM))


# report, how the fix begins or what it holds, what it must not hold
FIXES = {
    "an application": (f"I run the demo on a video.\n{OOM}", f"^{RUN}`", "accumulation"),
    "its weights": (
        f'File "module.py", line 9, in _apply\n{OOM}',
        f"^{RUN}` before its usual command: the weights",
        "batch",
    ),
    "a torch too old for the guard": (f"transcribing audio\n{OLD_OOM}", "^Cut the audio", "cudnn-guard"),
    "a Python too old for the guard": (f"/lib/python3.8/site-packages/x.py\n{OOM}", "smaller", "cudnn-guard"),
    "an embedded Python": (f"D:\\ComfyUI\\python_embeded\\x.py\n{OOM}", "`--lowvram`", "cudnn-guard"),
    "one's own training": (f"my code fails in loss.backward()\n{OOM}", "^Use a smaller batch, with gradient", "option"),
    "one's own inference": (f"my code for inference\n{OOM}", "^Run the model under `torch.no_grad()`", "gradient"),
    "an allocation beyond any help": (OOM.replace("512.00 MiB", "900.00 GiB"), "^Use a smaller", "Without the guard"),
    "the guard has failed": (f"cudnn-guard run did not help\n{OOM}", "smaller", "cudnn-guard"),
    "a batch has failed": (f"It fails even with batch size 1.\n{OLD_OOM}", "shorter input", "smaller batch"),
    "a long recording": (f"a 20 minute audio file\n{NOT_SUPPORTED}", "audio into shorter clips", "contiguous"),
    "a long text": (f"inference on a long text\n{BAD_ID}", "^Shorten the text", "classes"),
    "a dead context": (f"{samples.ILLEGAL_ACCESS}\nConv2d on torch.randn(4, 8, 9, 9)", "cudnn.enabled", "cudnn-guard"),
    "uv": (f"{NEW_CARD}, installed with uv", "`uv pip install --reinstall torch --index-url", "--force"),
    "poetry": (f"{NEW_CARD}, poetry", "`poetry source add", "pip install"),
    "conda": (f"{EXECUTION_FAILED}\nRTX 3060, cudatoolkit 10.2, pytorch 1.5.0", "`conda remove", "conda install"),
    "an old Python": (f"{EXECUTION_FAILED}\nRTX 3060, torch 1.5.0, python 3.6", "whl/cu113", "cu126"),
    "no torch": ("no kernel image is available\nmy GPU is a GTX 1060", "`-arch=sm_61`", "torch"),
    "an extension": (f'File "/env/mmcv/ops/nms.py"\n{NO_KERNEL_IMAGE}\nA100', "TORCH_CUDA_ARCH_LIST=8.0", "index-url"),
    "beside torch's cuDNN": (
        f"{NO_CUDNN_8}\ntorch 2.6.0",
        '--target cudnn8 "nvidia-cudnn-cu12==8.*"',
        "c.__path__",
    ),
    "cuDNN 8 for CUDA 11": (f"{NO_CUDNN_8}\nI have libcublas11", "nvidia-cudnn-cu11==8.*", "cu12"),
    "torch's own cuDNN": (f"{NO_CUDNN_9}\ntorch 2.6.0", "^Put the environment's cuDNN", 'install "nvidia'),
    "Windows": ("Could not locate cudnn_ops_infer64_8.dll", "`set PATH=", "LD_LIBRARY_PATH"),
    "torch without its packages": (
        "torch 2.0.1 from poetry\nImportError: libcudnn.so.8: cannot open shared object file",
        "`poetry run pip install --force-reinstall torch==2.0.1`",
        "LD_LIBRARY_PATH",
    ),
    "a system copy": (
        f"/usr/local/cuda-11.8/lib64/libcudnn_cnn_train.so.8: undefined symbol: _ZN5cudnn3cnn\n{NO_ENGINE}",
        "the cuDNN in `/usr/local/cuda-11.8/lib64`",
        "nvidia-cudnn",
    ),
    "a private folder": (f"/opt/acme-labs/libcudnn_ops.so.9: undefined symbol: cudnnX\n{NO_ENGINE}", "unset", "acme"),
    "the path has failed": (
        f"{MIXED}\nUbuntu, system cuDNN 9.3.0. Unsetting LD_LIBRARY_PATH did not help.",
        "^Uninstall the system's cuDNN 9.3.0 (`sudo apt remove",
        "LD_LIBRARY_PATH",
    ),
    "a container": (f"{MIXED} in Docker", "base image", "sudo"),
    "a forked worker": ("In a multiprocessing.Pool: CUDA error: initialization error", "spawn", "driver"),
    "a data loader": (
        "In DataLoader worker process 0: CUDA error: initialization error",
        "num_workers=0",
        "driver",
    ),
    "ZLUDA": (f"C:\\ComfyUI-Zluda\\x.py\n{NO_ENGINE}", "cudnn.enabled = False", "cudnn-guard"),
    "NaN in backward": (
        "Function 'ScaledDotProductCudnnAttentionBackward0' returned nan values",
        "enable_cudnn_sdp(False)",
        "driver",
    ),
    "varlen": ("varlen_attn(q, k, v)\ncuDNN Frontend error: No valid engine configs", "in place of", "cudnn.enabled"),
    "a slow search": ("With cudnn.benchmark = True every new size is very slow.", "benchmark = False", "cudnn-guard"),
    "a slow Conv3d": ("Conv3d in bf16 is 5x slower with torch 2.9.0", "cuDNN 9.15", "cudnn.enabled"),
    "a notebook": (f"Cell In[3], line 2\n{OOM}", "run `import cudnn_guard; cudnn_guard.install()` first", "guard run"),
    "ids in a notebook": (f"<ipython-input-3> {BAD_ID}", "cudnn_guard.install(check_indices=True)", "guard run"),
    "a guarded program": (f'File "/env/cudnn_guard/guard/block.py", line 3\n{OOM}', "smaller", "cudnn-guard"),
    "its ids": (f"{BAD_ID}\nin a `with safe_cudnn():` block", "`check_indices=True`", "usual command"),
    "torchvision": (f"{NEW_CARD}, torchvision 0.19", "torch torchvision --index-url", "adding torchvision"),
    "Python 3.8": (f"{EXECUTION_FAILED}\nRTX 3060, torch 1.5.0, python 3.8", "whl/cu124", "cu126"),
    "an old Python and no card": (f"{NO_KERNEL_IMAGE}\ntorch 1.5.0, python 3.7", "whl/cu117", "whl/cu128"),
    "an old torch and no Python": (f"{EXECUTION_FAILED}\nRTX 3060, torch 1.5.0", "whl/cu113", "cu126"),
    "a card beyond that Python": (f"{NO_KERNEL_IMAGE}\nH100, torch 1.12.0, python 3.7", "Python 3.10", "cu117"),
    "an old thread": (f"ann commented on May 3, 2021\n{NOT_SUPPORTED}, 30 minute audio", "^Cut the", "cudnn-guard"),
    "more than the cache holds": (
        "CUDA out of memory. Tried to allocate 9.50 GiB (GPU 0; 12 GiB total capacity; 2 GiB already allocated; "
        "4 GiB free; 7 GiB reserved in total by PyTorch)",
        "^Use a smaller",
        "fragmentation",
    ),
    "other batch sizes have failed": (f"I tried different batch sizes.\n{OLD_OOM}", "shorter input", "smaller batch"),
    "PATH has failed": (
        "Could not locate cudnn_ops64_9.dll\nI added its folder to the PATH and it still fails.",
        "^Copy all the DLLs",
        "set PATH",
    ),
    "WSL": ("WSL2: Could not load library libcudnn_cnn_infer.so.8", "/usr/lib/wsl/lib", "pip"),
    "a machine that goes down": ("My PC suddenly reboots when the GPU trains.", "power limit", "Reboot"),
    "a cure that is known": (
        f"Caffe: {samples.INTERNAL_ERROR}. I disabled cuDNN in the build, and the error disappears.",
        "release of cuDNN",
        "To decide",
    ),
    "a guess in TensorFlow": (
        "tensorflow: Failed to get convolution algorithm",
        "^To decide, run `export TF_",
        "batch",
    ),
    "NaN on a GTX 16 card": ("The loss is NaN on my 1650 Super.", "^Run the model in float32", "driver"),
    "a card with the wrong prefix": (f"{EXECUTION_FAILED}\nGTX 3070, torch 1.4.0", "^Install a CUDA 11", "RTX 50"),
    "no library path to unset": (
        "cuDNN version incompatibility: PyTorch was compiled  against (8, 9, 2) but found runtime version (8, 6, 0). "
        "PyTorch already comes bundled with cuDNN.",
        "^Reinstall torch",
        "LD_LIBRARY_PATH",
    ),
    "PowerShell": ("PS C:\\app> python x.py\nCould not locate cudnn_ops64_9.dll", "`$env:PATH = ", "%"),
    "the second card": (f"{NO_ENGINE}\nThe first GPU works, but not the second.", "CUDA_VISIBLE_DEVICES", "batch"),
    "a full card": ("net.cuda()\nRuntimeError: CUDA error: out of memory", "^Name a free GPU", "batch"),
    "pinned memory": ("in pin memory thread\nCUDA error: out of memory", "^Turn pinned memory off", "free GPU"),
    "a leak": (f"The VRAM usage climbs with each image.\n{OOM}", "^Keep no graph", "Without the guard"),
    "a model that is too large": (f"It fails while loading the model.\n{OLD_OOM}", "^Load a smaller", "batch"),
    "an assertion": (f"training\n{samples.DEVICE_ASSERT}", "^Check that every label", "Shorten"),
    "only evaluation fails": (f"Training is fine, but not the test script.\n{OLD_OOM}", "^Evaluate under", "option"),
    "the Trainer's logits": (
        frames("trainer_pt_utils.py", "nested_concat"),
        "preprocess_logits_for_metrics",
        "no_grad",
    ),
    "an evaluation that creeps": (
        f"Fine-tuning dies during evaluation, where memory slowly climbs.\n{OOM}",
        "^Give `TrainingArguments` `eval_accumulation_steps=1`",
        "Keep no graph",
    ),
    "the optimizer": (frames("torch/optim/adamw.py", "_init_group"), "^Use a leaner optimizer", "Without"),
    "an optimizer that is lean": (
        f"I already use adamw_8bit.\n{frames('torch/optim/adamw.py', 'step')}",
        "smaller",
        "leaner",
    ),
    "an optimizer's closure": (
        frames("torch/optim/adam.py", "step", *["layer.py", "forward"] * 4),
        "smaller batch",
        "leaner",
    ),
    "a checkpoint": (frames("serialization.py", "default_restore_location"), 'map_location="cpu"', "Without"),
    "a loss": (
        frames("train.py", "main", "modeling_llama.py", "forward", "functional.py", "cross_entropy"),
        "^Compute the loss without",
        "optimizer",
    ),
    "a validation loop": (frames("main.py", "validate", "conv.py", "forward"), "^Evaluate under", "Trainer"),
    "a VAE": (frames("diffusers/models/autoencoder_kl.py", "decode"), "enable_tiling", "offload"),
    "a pipeline": (frames("diffusers/pipeline_utils.py", "to", "m.py", "_apply"), "enable_model_cpu_offload", "batch"),
    "a late step": (f"epoch 7 step 1200 loss 0.3\n{OOM}", "^Keep no graph", "Without"),
    "a first step": (f"epoch 1 step 1 loss 0.3\n{OOM}", "smaller batch", "Keep no graph"),
    "a batch of one": (f"python train.py --batch_size 1\n{OLD_OOM}", "checkpointing", "smaller batch"),
    "another's share": (OOM.replace("21.00 GiB", "13.00 GiB"), "^Stop the other processes", "batch"),
    "room to spare": (OOM.replace("96.00 MiB", "9.00 GiB").replace("21.00", "12.00"), "expandable_segments", "batch"),
    "TF32": ("Conv2d on an A100 gives different results than on the CPU: allclose fails", "allow_tf32", "enabled"),
    "Python 2": (f"{NO_KERNEL_IMAGE}\ntorch 0.4.0, python 2.7", "^In a new environment with Python 3.10", "cu113"),
    "MIG": ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":830', "smaller", "driver"),
}


@pytest.mark.parametrize("name", FIXES)
def test_the_first_fix(name):
    report, wanted, unwanted = FIXES[name]
    fix = findings_in(report)[0].fix
    assert wanted in f"^{fix}"
    assert unwanted not in fix


@pytest.mark.parametrize("report", [EXECUTION_FAILED, f"{NO_ENGINE}\ntorch 1.13.1", "CUDNN failure 4000\nonnxruntime"])
def test_a_guess_leads_with_the_step_that_decides(report):
    best = findings_in(report)[0]
    assert (best.confidence, best.fix[:10]) == ("possible", "To decide,")


def test_a_guess_gives_one_fix_and_asks_for_the_facts_that_it_lacks():
    assert findings_in(f"{samples.INTERNAL_ERROR}\ntorch 1.13.1").pop(0).fix.count(". ") <= 2
    assert "collect_env" in findings_in("RuntimeError: CUDNN_STATUS_INTERNAL_ERROR")[0].fix


def test_no_release_is_named_where_the_text_has_none():
    assert findings_in(f"darknet on an RTX 2080, CUDA 9.1\n{EXECUTION_FAILED}")[0].evidence.endswith("is CUDA 9.1.")
