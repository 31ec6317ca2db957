# What DM3D's trainer needs beside one of Pointcept's scene configs. No key here is one of theirs.
custom_imports = dict(imports=["dm3d_plugin.host"])
task = "semantic_segmentation"
overwrite = False
log_interval = 50
augment = []  # Pointcept's transforms do the augmenting
compile = False  # Scenes change shape from step to step, so neither of these applies.
cuda_graphs = False
