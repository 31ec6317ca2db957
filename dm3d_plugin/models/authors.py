"""The import of checkpoints of DM3D's authors, and of Mamba3D and Point-MAE, which share some of their names."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import InputError

_PREFIXES = re.compile(r"^(module\.|MAE_encoder\.|base_model\.)+")
_OUTSIDE_BLOCKS = {
    "cls_token": "backbone.class_token",
    "cls_pos": "backbone.class_position",
    "cls_token_pt": "backbone.class_token",  # in Mamba3D's pre-training
    "cls_pos_pt": "backbone.class_position",
    "encoder.first_conv.3": "backbone.embedding.point",
    "encoder.first_conv.0": "backbone.embedding.lift.linear",
    "encoder.first_conv.1": "backbone.embedding.lift.norm",
    "encoder.second_conv.0": "backbone.embedding.join",
    "encoder.second_conv.1": "backbone.embedding.join_norm",
    "encoder.second_conv.3": "backbone.embedding.out",
    "pos_embed": "backbone.position",
    "norm": "backbone.norm",
    "cls_head_finetune.0": "head.0.linear",
    "cls_head_finetune.1": "head.0.norm",
    "cls_head_finetune.4": "head.2.linear",
    "cls_head_finetune.5": "head.2.norm",
    "cls_head_finetune.8": "head.4",
}
_INSIDE_BLOCKS = {
    "norm1": "local_norm",
    "norm2": "mixer_norm",
    "lfa.lga.affine_alpha_feat": "local.alpha",
    "lfa.lga.affine_beta_feat": "local.beta",
    "lfa.pre_norm_ft": "local.norm",
    "lfa.mlp.share_mlp": "local.proj",
    "mixer.in_proj": "mixer.in_proj",
    "mixer.out_proj": "mixer.fusion.out_proj",
    "mixer.AttentiveAdaptiveFusion.fuse_proj.weight": "mixer.fusion.mix",
    "mixer.A_log": "mixer.forward_path.A_log",
    "mixer.A_b_log": "mixer.channel_path.A_log",
    "mixer.A_d": "mixer.deformable_path.A_log",
    **{
        f"mixer.{theirs.format(suffix)}": f"mixer.{path}_path.{ours}"
        for suffix, path in {"": "forward", "_b": "channel", "_d": "deformable"}.items()
        for theirs, ours in {
            "conv1d{}": "conv",
            "x_proj{}": "x_proj",
            "dt_proj{}.weight": "step_proj.weight",
            "dt_proj{}.bias": "step_bias",
            "D{}": "skip",
        }.items()
    },
    **{
        f"mixer.point_deform_module.{theirs}": f"mixer.deformation.{ours}"
        for theirs, ours in {
            "sigma_s": "resampling.log_sigma",
            "sigma_t": "reordering.log_sigma",
            "semantic_proj": "offsets.semantic_proj",
            "offset_net.0": "offsets.conv",
            "offset_net.1": "offsets.reduce",
            "offset_net.2.fc": "offsets.excite",
            "offset_net.4": "offsets.predict",
        }.items()
    },
}
_FUSION_GROUP = 6
_SMALLEST_SIGMA = 1e-4


def is_authors_state(state: Mapping[str, Tensor]) -> bool:
    return any(_PREFIXES.sub("", key).startswith("encoder.first_conv.") for key in state)


def rename(key: str) -> str | None:
    """Our name for one of their tensors, or None if it takes no part in the computation."""
    key, table, prefix = _PREFIXES.sub("", key), _OUTSIDE_BLOCKS, ""
    if block := re.fullmatch(r"blocks\.blocks\.(\d+)\.(.+)", key):
        key, table, prefix = block[2], _INSIDE_BLOCKS, f"backbone.blocks.{block[1]}."
    theirs = next((name for name in table if f"{key}.".startswith(f"{name}.")), None)
    if theirs is None or key == "mixer.dt_proj_d.bias":
        return None
    return prefix + table[theirs] + key[len(theirs) :]


def rearrange(name: str, tensor: Tensor) -> Tensor:
    """Their tensor in the layout of our parameter `name`."""
    if name.endswith("fusion.mix"):
        return tensor.reshape(-1, _FUSION_GROUP, tensor.shape[1])
    if name.endswith(("class_token", "class_position", "alpha", "beta")):
        return tensor.flatten()
    tensor = tensor.flatten(1) if tensor.ndim == 3 else tensor
    if ".channel_path." in name:  # flipping its weights stands for flipping its input and output
        tensor = tensor.flip(1 if name.endswith("x_proj.weight") else 0)
    return tensor.T if name.endswith(("conv.weight", "A_log")) else tensor


def convert_state(state: Mapping[str, Tensor], keep_others: bool = False) -> dict[str, Tensor]:
    """With `keep_others`, tensors that we have no use for stay in, under their own names."""
    converted = {}
    for key, tensor in state.items():
        if name := rename(key):
            tensor = rearrange(name, tensor.float() if tensor.is_floating_point() else tensor)
            is_sigma = name.endswith("log_sigma")
            converted[name] = tensor.reshape(()).abs().clamp(min=_SMALLEST_SIGMA).log() if is_sigma else tensor
        elif keep_others:
            converted[_PREFIXES.sub("", key)] = tensor
    return converted


def classifier_config(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The config that fits a converted state."""
    block = "backbone.blocks.0.mixer."
    if "head.4.weight" not in state or f"{block}deformable_path.A_log" not in state:
        raise InputError("it is not a whole DM3D classifier. To start from its tensors, fine-tune from it.")
    embedding = [state[f"backbone.embedding.{layer}.weight"] for layer in ("lift.linear", "point", "join", "out")]
    classes, hidden = state["head.4.weight"].shape
    return {
        "type": "DM3DClassifier",
        "backbone": {
            "type": "DM3D-v1m1",
            "enc_mode": True,
            "in_channels": embedding[0].shape[1],
            "embed_channels": [len(weight) for weight in embedding[:3]],
            "channels": len(embedding[3]),
            "depth": sum(name.endswith("local.alpha") for name in state),
            "block": {"states": state[f"{block}forward_path.A_log"].shape[0]},
        },
        "head": {"type": "DM3DClsHead", "num_classes": classes, "hidden_channels": hidden},
    }
