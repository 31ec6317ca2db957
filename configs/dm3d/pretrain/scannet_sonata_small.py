# A few minutes of Sonata's pre-training for scannet_small's encoder, on scans without normals. It needs Pointcept.
from dm3d_plugin.config.load import find_config, read_config

recipe = read_config(find_config("pretrain/scannet_sonata"))
encoder = read_config(find_config("scannet_small"))["model"]["backbone"] | dict(enc_mode=True, mask_token=True)

recipe.update(save_path="exp/pretrain/scannet_sonata_small", seed=0, epoch=40, eval_epoch=1, batch_size=2, num_worker=1)
recipe.update(enable_amp=False, param_dicts=None)
recipe["scheduler"]["max_lr"] = recipe["optimizer"]["lr"]
recipe["model"].update(backbone=encoder, head_in_channels=sum(encoder["enc_channels"][-4:]), up_cast_level=3)
recipe["model"].update(head_hidden_channels=256, head_embed_channels=64, head_num_prototypes=256, momentum_base=0.98)

rooms = recipe["data"]["train"]
rooms.update(type="DM3DScanNetDataset")  # which needs no normals, and caches the thinned scans
rooms["transform"][0] = dict(type="DM3DGridSample", grid_size=0.04)
views, collect = rooms["transform"][2], rooms["transform"][-1]
views.update(view_keys=("coord", "origin_coord", "color"), max_size=4000)
collect.update(global_feat_keys=("global_color",), local_feat_keys=("local_color",))

globals().update(recipe)
del find_config, read_config, recipe, encoder, rooms, views, collect
