"""Where a model's weights go and in what form, and whether they will fit there."""

import copy
import ctypes
import gc
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel

from shared.errors import FatalError, NoRoomError, brief, install_line
from worker.engine.cpu.library import Kernels
from worker.engine.cpu.packing import Packer
from worker.engine.fallbacks import Fallbacks
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.engine.quantized.layout import packed_shape
from worker.engine.quantized.modules import slots_to_round
from worker.engine.quantized.weight import Products, TorchProducts

_BITSANDBYTES_BITS = {"int8": 8.0, "int4": 4.5}  # For each weight, scales included.
_NF4_BLOCK = 64
_CPU = torch.device("cpu")
_SPLIT_WEIGHTS_SHARE = 0.8
_CPU_PATHS = ("fused", "packed")
_TRITON_PATHS = ("triton", "triton-attention")
NVIDIA_DRIVER = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class Placement:
    # The first takes the input. Main memory, if it is among GPUs, is last.
    devices: list[torch.device]
    dtype: torch.dtype
    kernels: Kernels | None
    # What was asked for, or else the method by which the checkpoint was saved.
    quantization: str | None
    is_prequantized: bool
    # What multiplies the weights, if they are in our own quantised format.
    products: Products | None = None

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def is_split(self) -> bool:
        return len(self.devices) > 1

    @property
    def library_quantizes(self) -> bool:
        return self.quantization is not None and self.products is None

    @property
    def packs_floats(self) -> bool:
        """Whether a quantised checkpoint's plain matrices stay in their own type, and all else is in float32."""
        return self.is_prequantized and isinstance(self.products, Packer)

    @property
    def labels(self) -> tuple[str, str]:
        """Its devices and its type, as the fleet shows them."""
        numerics = [str(self.dtype).removeprefix("torch."), self.quantization]
        return "+".join(map(str, self.devices)), "/".join(filter(None, numerics))

    def loading_arguments(self, options: EngineOptions) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        arguments: dict[str, Any] = {"dtype": self.dtype}
        if self.products:
            return arguments  # It is read into main memory, and only packed weights go on to a GPU.
        if self.is_split:
            limits = {
                device.index if device.type == "cuda" else "cpu": _room(device, options, is_split=True)
                for device in self.devices
            }
            arguments |= {"device_map": "auto", "max_memory": limits}
        elif self.library_quantizes or self.device != _CPU:
            # Straight to the device, since main memory may be smaller than it. That takes accelerate.
            arguments |= {"device_map": {"": self.device}} if find_spec("accelerate") else {}
        if self.library_quantizes and not self.is_prequantized:
            if not find_spec("bitsandbytes"):
                message = f"--quantize {self.quantization} needs bitsandbytes here; install it with: "
                raise FatalError(message + install_line("quantize"))
            logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It warns of each cast, in every layer and step.
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_8bit=self.quantization == "int8",
                load_in_4bit=self.quantization == "int4",
                # No outlier search: it looks across the batch, so one request would change another's reply.
                llm_int8_threshold=0.0,
                llm_int8_enable_fp32_cpu_offload=options.cpu_offloading,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=torch.float32 if torch_dtype_for(self.device) == torch.float32 else self.dtype,
            )
        return arguments


def place(
    config: Any, options: EngineOptions, fallbacks: Fallbacks, *, wants_kernels: bool, saved_format: str | None = None
) -> Placement:
    """`saved_format` is that of a checkpoint which is read into our own format."""
    devices = _choose_devices(options, fallbacks)
    dtype, kernels = _choose_numerics(options, devices[0], fallbacks, wants_kernels)
    saved_as = saved_format or (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if saved_as and options.quantize:
        raise FatalError(f"The checkpoint is already quantised, by {saved_as}; leave --quantize out.")
    if saved_format and len(devices) > 1:
        raise FatalError(f"{saved_format} weights run on one device here; leave out --num-gpus and --cpu-offloading.")
    products = None
    if saved_format or options.quantize:
        products = _choose_products(options, devices, dtype, kernels, fallbacks)
        products = products or (TorchProducts() if saved_format else None)
    return Placement(devices, dtype, kernels, saved_as or options.quantize, bool(saved_as), products)


def why_no_kernels(placement: Placement, options: EngineOptions) -> str | None:
    """Why a path that needs the CPU kernels cannot be taken, or None if it can."""
    if placement.kernels:
        return None
    reason = "that path is for a CPU, with its compiled kernels"
    return f"{reason}, which --no-compile turns off" if placement.device == _CPU and not options.compile else reason


def check_triton(device: torch.device) -> None:
    """Raise UnsupportedError if Triton's kernels cannot run on it."""
    if not find_spec("triton"):
        raise UnsupportedError(f"Triton is not installed (install it with: {install_line('triton')})")
    try:
        from worker.engine.cuda.kernels.launch import IS_INTERPRETED
    except Exception as error:  # A release that is too old may lack any of the names that we use.
        raise UnsupportedError(f"Triton cannot be imported ({brief(error)})") from error
    if device.type == "cpu" and not IS_INTERPRETED:
        raise UnsupportedError("on a CPU it runs only in Triton's interpreter, which TRITON_INTERPRET=1 turns on")


def check_fit(meta_model: PreTrainedModel, file_bytes: int, placement: Placement, options: EngineOptions) -> None:
    """Raise NoRoomError if the weights will not fit on their devices."""
    if placement.library_quantizes and placement.quantization == "int4":
        _check_nf4_widths(meta_model if placement.device == _CPU else meta_model.get_decoder())
    is_as_saved = placement.is_prequantized and not _is_widened(placement)
    needed = file_bytes if is_as_saved else _weight_bytes(meta_model, placement)
    room = sum(_room(device, options, is_split=placement.is_split) for device in placement.devices)
    if needed > room:
        where, numerics = placement.labels
        remedies = "--quantize, --num-gpus or --cpu-offloading" if placement.device != _CPU else "--quantize"
        raise NoRoomError(
            f"The model's weights take {size_of(needed)} in {numerics}, but {where} has room for {size_of(room)}; "
            f"see {remedies}."
        )


def configure_cuda() -> None:
    """Call this before torch first uses the GPU."""
    # transformers loads all the weights into one block. Only this setting frees the holes that merging leaves.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length, which stalls every step.


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    from worker.loading.hardware import available_memory  # It imports psutil, which only a CPU worker needs.

    return available_memory()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # Only glibc has this, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)


def torch_dtype_for(device: torch.device) -> torch.dtype:
    """The type that torch's own operations are fast in."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def _choose_devices(options: EngineOptions, fallbacks: Fallbacks) -> list[torch.device]:
    device = "cpu" if options.device == "auto" and options.path in _CPU_PATHS else options.device
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        if options.num_gpus > 1:
            raise FatalError(f"--num-gpus is {options.num_gpus}, but the device is the CPU.")
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if device == "auto" and NVIDIA_DRIVER.exists() and not is_hidden:
            fallbacks.add("the GPU", _why_no_gpu())
        return [_CPU]
    if not torch.cuda.is_available():
        raise FatalError(f"--device is {options.device}, but {_why_no_gpu()}.")
    configure_cuda()
    first = int(options.device.partition(":")[2] or 0)
    if first + options.num_gpus > torch.cuda.device_count():
        asked = f"--device is {options.device}" if options.num_gpus == 1 else f"--num-gpus is {options.num_gpus}"
        raise FatalError(f"{asked}, but torch sees {torch.cuda.device_count()} GPUs.")
    torch.cuda.set_device(first)
    gpus = [torch.device("cuda", first + number) for number in range(options.num_gpus)]
    return [*gpus, _CPU] if options.cpu_offloading else gpus


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} cannot use a GPU here ({brief(error)})"
    return "torch sees 0 GPUs"


def _choose_numerics(
    options: EngineOptions, device: torch.device, fallbacks: Fallbacks, wants_kernels: bool
) -> tuple[torch.dtype, Kernels | None]:
    asked: torch.dtype | None = None if options.dtype == "auto" else getattr(torch, options.dtype)
    if device == _CPU and options.compile and wants_kernels and options.path in ("auto", *_CPU_PATHS):
        try:
            # The kernels widen bfloat16 as they read it, so it wins even where the processor cannot multiply it.
            kernels = Kernels(asked or torch.bfloat16, options)
            return kernels.dtype, kernels
        except UnsupportedError as error:
            fallbacks.add("the CPU kernels, which are several times faster", str(error))
    return asked or torch_dtype_for(device), None


def _choose_products(
    options: EngineOptions,
    devices: list[torch.device],
    dtype: torch.dtype,
    kernels: Kernels | None,
    fallbacks: Fallbacks,
) -> Products | None:
    """The fast kernels for our format on these devices, if there are any."""
    if len(devices) > 1:
        return None
    if devices != [_CPU] or options.path in _TRITON_PATHS:
        return _triton_products(options, devices[0], dtype, fallbacks)
    if not options.compile:
        return None
    with suppress(UnsupportedError):  # The stock engine and the eager path use the CPU kernels for this alone.
        return Packer(kernels or Kernels(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, options))
    return None


def _triton_products(
    options: EngineOptions, device: torch.device, dtype: torch.dtype, fallbacks: Fallbacks
) -> Products | None:
    try:
        check_triton(device)
        from worker.engine.cuda.products import TritonProducts

        (products := TritonProducts()).try_out(device, dtype)
    except Exception as error:
        if options.path != "eager":  # That path was not chosen for its speed, so this is no reason to stop.
            fallbacks.add("the Triton kernels for quantised weights", brief(error))
        return None
    return products


def _check_nf4_widths(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.in_features % _NF4_BLOCK:
            raise FatalError(
                f"--quantize int4 goes through bitsandbytes here, which needs layers that are a multiple of "
                f"{_NF4_BLOCK} wide, and this model has one of {module.in_features}; try --quantize int8."
            )


def _room(device: torch.device, options: EngineOptions, *, is_split: bool) -> int:
    if device == _CPU:
        return free_memory(device)
    share = min(free_memory(device), int(torch.cuda.mem_get_info(device)[1] * options.gpu_memory_utilization))
    # accelerate fills each GPU up to this limit, so a split model must leave room for the KV cache.
    return min(share, options.max_gpu_memory or int(share * (_SPLIT_WEIGHTS_SHARE if is_split else 1)))


def _is_widened(placement: Placement) -> bool:
    """Whether transformers will dequantise the checkpoint on loading, for want of a kernel for its format."""
    is_on_gpu = placement.device != _CPU
    if placement.quantization == "mxfp4" and not placement.products:
        return not (is_on_gpu and find_spec("kernels") and find_spec("triton"))
    return placement.quantization == "fp8" and not (is_on_gpu and torch.cuda.get_device_capability() >= (8, 9))


def _weight_bytes(meta_model: PreTrainedModel, placement: Placement) -> int:
    quantize, parameters = placement.quantization or "", sum(one.numel() for one in meta_model.parameters())
    if placement.products:
        model = copy.deepcopy(meta_model)  # Finding the slots changes some modules.
        slots = slots_to_round(model, quantize)
        narrow = sum(math.prod(slot.matrix.shape) for slot in slots)
        narrow_bytes = sum(math.prod(packed_shape(one.format, one.shape, placement.products.panel)) for _, one in slots)
    else:
        head, bits = meta_model.get_output_embeddings(), _BITSANDBYTES_BITS.get(quantize, 0)
        linears = [one for one in meta_model.modules() if isinstance(one, torch.nn.Linear) and one is not head]
        narrow = sum(module.weight.numel() for module in linears) if bits else 0
        narrow_bytes = int(narrow * bits / 8)
    return int(parameters - narrow) * placement.dtype.itemsize + narrow_bytes


def size_of(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
