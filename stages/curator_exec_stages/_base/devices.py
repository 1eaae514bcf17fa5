"""Running a model on the device that a stage's `Resources` ask for, and on no other."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from curator_exec import Resources, WorkerInfo

CPU, GPU, NEURON = "CPU", "GPU", "neuron_cores"
_ACCELERATORS = (NEURON, "HPU", "TPU")
_CUDA = "CUDAExecutionProvider"
# ONNX Runtime and PyTorch have no type of exception for it that covers every device.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|bad.alloc|ALLOC_FAILED|smaller than requested bytes", re.IGNORECASE
)


def requested_device(resources: Resources, supported: tuple[str, ...]) -> str:
    """The one kind of device that `resources` ask for. Other custom resources are not devices."""
    asked = [GPU] if resources.gpus or resources.gpu_memory_gb else []
    asked += [name for name in _ACCELERATORS if resources.custom.get(name)]
    if len(asked) > 1 or (asked and asked[0] not in supported):
        raise ValueError(f"it asks for {resources}, but its model runs on one of: {', '.join(supported)}")
    if resources.gpus > 1:
        raise ValueError(f"it asks for {resources}, but a worker uses one GPU: add workers instead")
    return asked[0] if asked else CPU


def granted_device(resources: Resources, supported: tuple[str, ...], worker: WorkerInfo) -> str:
    """The requested kind of device, once it is known that this worker was given one."""
    device = requested_device(resources, supported)
    if device != CPU and not worker.devices.get(device):
        raise RuntimeError(f"it asks for {resources}, but its worker was given no {device}")
    return device


def thread_count(resources: Resources) -> int:
    """How many threads a worker may keep busy."""
    return max(1, int(resources.cpus))


def is_out_of_memory(error: Exception) -> bool:
    """Whether a model raised `error` because its device has too little memory."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def torch_device(device: str, threads: int) -> str:
    """PyTorch's name for `device`. It is also told how many threads it may use."""
    import torch

    if device == GPU and not torch.cuda.is_available():
        raise RuntimeError("a GPU was asked for, but PyTorch cannot use it: check its build and the driver")
    torch.set_num_threads(threads)
    return "cuda" if device == GPU else "cpu"


def check_cuda_build() -> None:
    """Raise unless the installed ONNX Runtime can use a GPU."""
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        raise RuntimeError(
            "a GPU was asked for, but this node's onnxruntime is built for CPUs: "
            "pip uninstall onnxruntime, then pip install onnxruntime-gpu"
        )


def onnx_session(path: Path, device: str, resources: Resources) -> Any:
    """An ONNX Runtime session on the CPU or on the worker's GPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count(resources)
    options.inter_op_num_threads = 1
    provider: tuple[str, dict[str, int]] = ("CPUExecutionProvider", {})
    if device == GPU:
        check_cuda_build()
        # CUDA_VISIBLE_DEVICES shows the worker only its own GPU, which is therefore number 0.
        limit = {"gpu_mem_limit": int(resources.gpu_memory_gb * 2**30)} if resources.gpu_memory_gb else {}
        provider = (_CUDA, {"device_id": 0, **limit})
    session = onnxruntime.InferenceSession(str(path), options, providers=[provider])
    # ONNX Runtime moves to the CPU with no more than a warning, both when it loads and when it runs.
    session.disable_fallback()
    if provider[0] not in session.get_providers():
        raise RuntimeError(
            "a GPU was asked for, but onnxruntime could not start CUDA on it: check the driver, and the "
            "CUDA and cuDNN libraries that its log names"
        )
    return session
