# Few-shot classification on ModelNet40, by the paper's recipe. `dm3d fewshot` runs its settings and folds.
_base_ = ["modelnet40.py"]

save_path = "exp/modelnet40_fewshot"
eval_interval = 100  # an epoch is only a few steps

model = dict(backbone=dict(drop_path=0.3), head=dict(num_classes=5))

augment = [dict(type="DM3DResample", count=1024), dict(type="DM3DRotate", axis="y")]

# The sweep sets way, shot, fold and the class names. `seed` draws the folds where data_root lacks the published ones.
fold = dict(type="DM3DModelNetFewShotDataset", data_root="data/ModelNetFewshot", way=5, shot=10, fold=0, seed=0)
data = dict(
    description="one few-shot fold of ModelNet40",
    num_classes=5,
    names=[f"class {label}" for label in range(5)],
    train=fold,
    val=fold,
    test=fold,
)

del fold
