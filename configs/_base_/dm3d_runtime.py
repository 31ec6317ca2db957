# What every DM3D config shares. docs/training.md explains the keys.
custom_imports = dict(imports=["dm3d_plugin.host"])

weight = None  # weights to start from
resume = False
overwrite = False  # whether to replace an earlier run's results
save_path = "exp/dm3d"
seed = 0  # None draws one

epoch = 300
evaluate = True
eval_interval = 10  # evaluate and save every so many epochs, and at the last
eval_epoch = 1  # Pointcept's launcher needs a divisor of `epoch` here
test_votes = 0  # if set, a classifier's test also scores the mean logits of so many augmented copies
log_interval = 50  # steps between readings of the loss

batch_size = 32  # over all GPUs, as are the next three
batch_size_val = 64
batch_size_test = 64
num_worker = 0  # cached clouds need no worker processes
gradient_accumulation_steps = 1
clip_grad = None
enable_amp = True  # in training on CUDA; evaluation and the CPU use float32
amp_dtype = "bfloat16"
cuda_graphs = True  # replay the step, on one GPU
compile = "auto"  # on a GPU, if the run is long enough to repay it

optimizer = dict(type="AdamW", lr=5e-4, weight_decay=0.05)
param_dicts = None
scheduler = dict(type="DM3DWarmupCosine", warmup_epochs=10, start_lr=1e-6, final_lr=1e-6)
weight_averaging = 0.0  # if set, the result is the average of about this last fraction of the run's weights
frozen_statistics = 0.0  # in this last fraction of the epochs, BatchNorm keeps its statistics, as in prediction
class_balance = 0.0  # objects are drawn in proportion to their class's size to the power of minus this
augment = []  # random changes to whole batches, on the device

# Only the Pointcept engine reads the rest.
sync_bn = False
find_unused_parameters = False
empty_cache = False
empty_cache_per_epoch = False
mix_prob = 0
enable_wandb = False
wandb_project = "dm3d"
wandb_key = None

train = dict(type="DM3DTrainer")
test = dict(type="DM3DTester")
hooks = [
    dict(type="DM3DCheckpointLoader"),
    dict(type="ModelHook"),
    dict(type="DM3DInformationWriter"),
    dict(type="DM3DEvaluator"),
    dict(type="DM3DCheckpointSaver"),
]
