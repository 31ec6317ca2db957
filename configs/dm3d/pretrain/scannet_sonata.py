# Self-supervised pre-training of the scene encoder on ScanNet's training rooms, by Sonata's recipe. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

recipe = with_dm3d(
    "sonata/pretrain-sonata-v1m1-0-base.py",
    features=("color", "normal"),  # as in `scannet`, so that every tensor of the encoder fits it
    save_path="exp/pretrain/scannet_sonata",
    model=dict(head_in_channels=128 + 256 + 512, teacher_custom=dict(_delete_=True, drop_path=0.0)),
    # The rate falls by Sonata's factor with each layer below the top, of which a stage has two.
    param_dicts=[dict(keyword=f"encoder.{stage}.", lr=0.004 * 0.9 ** (8 - 2 * stage)) for stage in range(5)],
)
recipe["scheduler"]["max_lr"] = [group["lr"] for group in (recipe["optimizer"], *recipe["param_dicts"])]
recipe["data"]["train"] = recipe["data"]["train"]["datasets"][0] | dict(split="train")
globals().update(recipe)
del with_dm3d, recipe
