# Classification on ScanObjectNN's OBJ-ONLY (objects without their background), by the paper's recipe.
_base_ = ["scanobjectnn_objbg.py"]

save_path = "exp/scanobjectnn_objonly"

data = dict(
    description="ScanObjectNN OBJ-ONLY",
    train=dict(subset="main_split_nobg"),
    val=dict(subset="main_split_nobg"),
    test=dict(subset="main_split_nobg"),
)
