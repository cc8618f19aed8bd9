"""Tells a long forward pass from a hung one."""

from torch import nn


class LayerCount:
    """Counts the layers that a model has finished."""

    def __init__(self, model: nn.Module) -> None:
        self.count = 0
        for stack in model.modules():
            for layer in stack if isinstance(stack, nn.ModuleList) else ():
                layer.register_forward_hook(self._on_layer)

    def _on_layer(self, *_: object) -> None:
        self.count += 1
