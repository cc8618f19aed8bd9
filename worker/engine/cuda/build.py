"""Puts a loaded model on the Triton kernels."""

from functools import partial

from transformers import PreTrainedModel

from worker.engine.batching.attention import SplitAttention
from worker.engine.batching.batch import PagedModel
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import BridgedModel, install_attention
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.bridged import TritonBridge
from worker.engine.cuda.decoder import TritonDecoder
from worker.engine.cuda.kernels import sampling
from worker.engine.cuda.model import CudaModel
from worker.engine.decoder.families import describe
from worker.engine.decoder.source import ModuleWeights
from worker.engine.sampling.sampler import SamplingKernels
from worker.loading.placement import Placement


def build_on_triton(
    model: PreTrainedModel, adapters: Adapters, placement: Placement, *, has_spec: bool
) -> tuple[PagedModel, SamplingKernels]:
    if has_spec:
        source = ModuleWeights(model)
        return CudaModel(TritonDecoder(describe(model.config, source), source, adapters), adapters), sampling
    shapes, new_attention = install_attention(model), partial(TritonAttention, dtype=placement.dtype)
    if placement.is_split:  # A graph cannot span devices, nor fetch weights from main memory.
        return BridgedModel(model, SplitAttention(shapes, new_attention), adapters), sampling
    return CudaModel(TritonBridge(model, new_attention(shapes), adapters), adapters), sampling
