"""Writes a Q4_K_M file with random weights and Llama-3-8B's layers: `python -m bench.harness.random_gguf SOURCE OUT`.

The tokeniser is that of SOURCE, another GGUF file.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFWriter
from numpy.typing import NDArray

_LAYERS, _HIDDEN, _INNER, _HEADS, _KV_HEADS = 32, 4096, 14336, 32, 8
_Q4_K, _Q6_K = GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K


def _matrices(vocabulary: int) -> Iterator[tuple[str, int, int, GGMLQuantizationType]]:
    """With six bits where llama-quantize would give them."""
    yield from [("token_embd", vocabulary, _HIDDEN, _Q4_K), ("output", vocabulary, _HIDDEN, _Q6_K)]
    kv_width, edge = _HIDDEN // _HEADS * _KV_HEADS, _LAYERS // 8
    for layer in range(_LAYERS):
        finer = _Q6_K if not edge <= layer < _LAYERS - edge or (layer - edge) % 3 == 2 else _Q4_K
        for name, rows, depth, kind in [
            ("attn_q", _HIDDEN, _HIDDEN, _Q4_K),
            ("attn_k", kv_width, _HIDDEN, _Q4_K),
            ("attn_v", kv_width, _HIDDEN, finer),
            ("attn_output", _HIDDEN, _HIDDEN, _Q4_K),
            ("ffn_gate", _INNER, _HIDDEN, _Q4_K),
            ("ffn_up", _INNER, _HIDDEN, _Q4_K),
            ("ffn_down", _HIDDEN, _INNER, finer),
        ]:
            yield f"blk.{layer}.{name}", rows, depth, kind


def _blocks(generator: np.random.Generator, rows: int, depth: int, kind: GGMLQuantizationType) -> NDArray[np.uint8]:
    """Random bytes, with scales that give the weights a mean of 0 and a deviation near 0.02."""
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (rows, depth // weights, size), dtype=np.uint8)
    if kind == _Q4_K:
        blocks[..., :4] = np.array([8e-5, 6e-4], np.float16).view(np.uint8)
    else:
        blocks[..., -18:-2] &= 31
        blocks[..., -2:] = np.array([6.2e-5], np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write(source: Path, out: Path) -> None:
    fields, writer, generator = GGUFReader(source).fields, GGUFWriter(out, "llama"), np.random.default_rng(0)
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_block_count(_LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(_HIDDEN)
    writer.add_feed_forward_length(_INNER)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ["output", *(f"blk.{layer}.{part}" for layer in range(_LAYERS) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(_HIDDEN, np.float32))
    for name, rows, depth, kind in _matrices(len(fields["tokenizer.ggml.tokens"].data)):
        writer.add_tensor(f"{name}.weight", _blocks(generator, rows, depth, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]))
