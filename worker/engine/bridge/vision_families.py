"""How each family's images become tokens: the tiles in its processor's output, their embeddings and their positions."""

import hashlib
from typing import Any

import torch

# Tensors, by the names under which the model takes them.
Inputs = dict[str, torch.Tensor]


class VisionFamily:
    """Tiles of one size, each a run of plain tokens. The other families say how they differ from this."""

    # Its images need more of a step than one embedding for each token, which only a DecoderSpec's paths give.
    needs_spec = False
    # An image is one tile of any size, whose tokens are placed by their row and column (M-RoPE).
    has_grid = False
    # Modules that neither text nor images use.
    unused: tuple[str, ...] = ()

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def is_bidirectional(self) -> bool:
        """Whether a tile's tokens see one another in both directions."""
        return False

    def cut(self, inputs: Inputs) -> list[Inputs]:
        """Each tile's arguments for `get_image_features`, as views of the processor's output."""
        leading = inputs["pixel_values"].shape[:-3]  # The dimensions before channel, height and width index tiles.
        per_tile = {
            name: tensor.reshape(leading.numel(), *[1] * len(leading), *tensor.shape[len(leading) :])
            for name, tensor in inputs.items()
            if name.startswith("pixel_")
        }
        return [{name: tensor[index] for name, tensor in per_tile.items()} for index in range(leading.numel())]

    def area(self, tile: Inputs) -> int:
        """In any unit. A prompt's image tokens are divided among its tiles in proportion to this."""
        return 1

    def grid(self, tile: Inputs) -> tuple[int, int] | None:
        """The rows and columns of its tokens, if the family `has_grid`."""
        return None

    def features(self, output: Any) -> list[torch.Tensor]:
        """From `get_image_features`: one tile's embeddings, then what is added after each of the first layers."""
        return [output.pooler_output[0]]

    def layout(self, model: Any, language: Any, is_image: torch.Tensor, grid: tuple[int, int]) -> dict[str, Any]:
        """The positions or masks that `model` would give its language model, for texts with one image of this grid."""
        return {}


class _Gemma3(VisionFamily):
    needs_spec = True

    @property
    def is_bidirectional(self) -> bool:
        return True

    def layout(self, model: Any, language: Any, is_image: torch.Tensor, grid: tuple[int, int]) -> dict[str, Any]:
        like_embeddings = is_image[..., None].to(language.dtype)
        masks = model.create_masks_for_generate(language.config, like_embeddings, None, None, None, is_image)
        return {"attention_mask": masks}


class _Gemma4(_Gemma3):
    """An image is one tile, of patches that are padded to a fixed number."""

    unused = ("audio_tower", "embed_audio")

    @property
    def is_bidirectional(self) -> bool:
        return bool(self.config.text_config.use_bidirectional_attention == "vision")

    def cut(self, inputs: Inputs) -> list[Inputs]:
        images = zip(inputs["pixel_values"].split(1), inputs["image_position_ids"].split(1), strict=True)
        return [{"pixel_values": patches, "image_position_ids": places} for patches, places in images]

    def area(self, tile: Inputs) -> int:
        return int((tile["image_position_ids"][..., 0] >= 0).sum())


class _Qwen3(VisionFamily):
    """The patches of all the images lie end to end."""

    needs_spec = has_grid = True

    def cut(self, inputs: Inputs) -> list[Inputs]:
        grids = inputs["image_grid_thw"]
        images = zip(torch.split(inputs["pixel_values"], grids.prod(dim=1).tolist()), grids.split(1), strict=True)
        return [{"pixel_values": patches, "image_grid_thw": grid} for patches, grid in images]

    def area(self, tile: Inputs) -> int:
        return len(tile["pixel_values"])

    def grid(self, tile: Inputs) -> tuple[int, int]:
        _, rows, columns = (tile["image_grid_thw"][0] // self.config.vision_config.spatial_merge_size).tolist()
        return rows, columns

    def features(self, output: Any) -> list[torch.Tensor]:
        # Some releases of transformers split these by image, as they do the embeddings.
        deepstack = getattr(output, "deepstack_features", None) or ()
        return [*super().features(output), *(one if torch.is_tensor(one) else one[0] for one in deepstack)]

    def layout(self, model: Any, language: Any, is_image: torch.Tensor, grid: tuple[int, int]) -> dict[str, Any]:
        patches = [1, *(side * self.config.vision_config.spatial_merge_size for side in grid)]
        grids = is_image.new_tensor([patches] * len(is_image))
        positions, _ = model.base_model.get_rope_index(is_image, mm_token_type_ids=is_image, image_grid_thw=grids)
        return {"position_ids": positions}


_FAMILIES = {
    "idefics3": VisionFamily,
    "smolvlm": VisionFamily,
    "internvl": VisionFamily,
    "llava": VisionFamily,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4,
    "qwen3_vl": _Qwen3,
    "qwen3_vl_moe": _Qwen3,
    "qwen3_5": _Qwen3,
    "qwen3_5_moe": _Qwen3,
}
# These take any tower, and some towers have no fixed size of tile.
_TOWERS = {
    "internvl": ("internvl_vision",),
    "llava": ("clip_vision_model", "siglip_vision_model"),
}


def vision_family(config: Any) -> VisionFamily | None:
    """None for a model whose images the batching engine cannot take."""
    family, towers = _FAMILIES.get(config.model_type), _TOWERS.get(config.model_type)
    if family is None or (towers and type(config.vision_config).model_type not in towers):
        return None
    return family(config)


def digest_of_tile(tile: Inputs) -> bytes:
    """It covers all that the tower is given, since the same patches in another grid are another image."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tile.items()):
        digest.update(repr((name, tuple(tensor.shape))).encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.digest()
