"""A layer's router and experts. The experts become the tall matrices of quantized/experts.py."""

from dataclasses import dataclass

import numpy as np
import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.translation import Translation


@dataclass(frozen=True)
class Mixture:
    # transformers' names for the two modules, and for the settings that count all the experts and a token's.
    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    count: str = "num_local_experts"
    active: str = "num_experts_per_tok"
    # Otherwise an expert is as wide as the file says that a feed-forward is.
    has_own_width: bool = True
    has_biases: bool = False
    has_shared_expert: bool = False

    def translate(self, model: Translation, ours: str, theirs: str) -> None:
        if f"{theirs}.ffn_down_exps.weight" not in model.header.tensors:
            raise UnsupportedError(f"it is a mixture of experts without {theirs}.ffn_down_exps")
        config, width = model.config, model.config["hidden_size"]
        count, active = (model.positive(name, int) for name in ("expert_count", "expert_used_count"))
        if active > count:
            raise model.header.wrong(f"it claims to use {active} of {count} experts")
        config |= {self.count: count, self.active: active}
        inner = config["intermediate_size"]
        if self.has_own_width:
            inner = config["moe_intermediate_size"] = model.positive("expert_feed_forward_length", int, inner // active)
        model.small(f"{ours}.{self.router}.weight", f"{theirs}.ffn_gate_inp.weight", count, width)
        if self.has_biases:
            model.bias(f"{ours}.{self.router}", f"{theirs}.ffn_gate_inp", count)
        for kind, shape in _shapes(width, inner).items():
            names = f"{ours}.{self.experts}.{kind}_proj", f"{theirs}.ffn_{kind}_exps"
            if kind != "down" and f"{theirs}.ffn_gate_up_exps.weight" in model.header.tensors:
                model.take(
                    f"{theirs}.ffn_gate_up_exps.weight", count, 2 * inner, width
                )  # Before the sizes take memory.
                rows = np.arange(count * 2 * inner).reshape(count, 2, inner)[:, int(kind == "up")].flatten()
                model.linear(names[0], f"{theirs}.ffn_gate_up_exps", (count, 2 * inner, width), rows)
            else:
                model.linear(*names, (count, *shape))
            if self.has_biases:
                model.small(f"{names[0]}.bias", f"{names[1]}.bias", count, shape[0], change=torch.flatten)
        if self.has_shared_expert:
            inner = config["shared_expert_intermediate_size"] = model.positive("expert_shared_feed_forward_length", int)
            model.small(f"{ours}.mlp.shared_expert_gate.weight", f"{theirs}.ffn_gate_inp_shexp.weight", 1, width)
            for kind, shape in _shapes(width, inner).items():
                model.linear(f"{ours}.mlp.shared_expert.{kind}_proj", f"{theirs}.ffn_{kind}_shexp", shape)


def _shapes(width: int, inner: int) -> dict[str, tuple[int, int]]:
    return {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
