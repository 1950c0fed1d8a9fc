"""Map the tensor keys of weights format version 1 to those of version 2, which renamed submodules only."""

from collections.abc import Mapping

from torch import Tensor

_RESIDUAL_UNET_RENAMES = {
    "shrink": "downsample",
    "down": "encoder_convs",
    "grow": "upsample_projection",
    "up": "decoder_convs",
}
# Per part: a dot-separated component of a version 1 key, and its replacement. Other components are unchanged.
KEY_COMPONENT_RENAMES = {
    "splats": {
        "by_height": "level_affine",
        "shrink": "downsample",
        "think": "residual_convs",
        "narrow": "output_projection",
        "last": "output_conv",
        "look": "sampling_head",
        "heads": "reparameterizer",
    },
    "points": {
        **_RESIDUAL_UNET_RENAMES,
        "embed": "token_embedding",
        "within": "self_attention",
        "across": "cross_attention",
        "context": "context_unet",
        "read": "input_projection",
        "mix": "update_conv",
        "trust": "confidence_head",
        "cells": "coarse_head",
        "hand_down": "coarse_to_fine",
        "read_pixels": "fine_projection",
        "mix_pixels": "fine_unet",
        "pixels": "fine_heads",
        "kinship": "affinity_embedding",
        "leanings": "logit_head",
    },
    "plane": {
        **_RESIDUAL_UNET_RENAMES,
        "volume": "cost_volume",
        "first": "depth_conv",
        "second": "spatial_conv",
        "last": "output_conv",
        "source": "source_encoder",
        "pixel": "shared_encoder",
        "hourglass": "unet",
        "again": "source_update",
        "context": "context_projection",
        "blend": "blend_head",
        "heads": "attribute_head",
    },
}


def migrate_state_dict(part: str, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the version 1 `state_dict` of the network `part` with version 2 keys, in the same order."""
    renames = KEY_COMPONENT_RENAMES.get(part, {})
    return {".".join(renames.get(name, name) for name in key.split(".")): tensor for key, tensor in state_dict.items()}
