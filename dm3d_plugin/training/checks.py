"""Refuses a config that cannot work, before any data is read."""

from ..building import check_choice, require_count
from ..config.load import Config, has_dm3d_trainer, splits_of
from ..data.augment import AUGMENTATIONS
from ..data.readers import READERS, reader_config
from ..data.transforms import TRANSFORMS
from ..errors import InputError
from ..tasks import task_of
from .step import AMP_DTYPES

COUNTS = ("epoch", "eval_interval", "log_interval", "gradient_accumulation_steps", "batch_size")
SWITCHES = ("resume", "overwrite", "evaluate", "enable_amp")
FRACTIONS = ("weight_averaging", "class_balance", "frozen_statistics")


def check_settings(config: Config, world: int = 1) -> None:
    """What both engines need of a config for our training step, on `world` ranks."""
    needed = (*COUNTS, *SWITCHES, "task", "augment", "optimizer", "scheduler")
    if missing := [key for key in needed if key not in config]:
        raise InputError(f"The config lacks {', '.join(missing)}. Let it inherit from a shipped config, with _base_.")
    for key in COUNTS:
        require_count(key, config[key])
    for key in SWITCHES:
        if config[key] not in (True, False):
            raise InputError(f"{key} must be True or False, not {config[key]!r}.")
    for key, least in (("num_worker", 0), ("seed", 0), ("batch_size_val", 1), ("batch_size_test", 1)):
        if config[key] is not None:
            require_count(key, config[key], least)
    if config.clip_grad is not None and not (isinstance(config.clip_grad, int | float) and config.clip_grad > 0):
        raise InputError(f"clip_grad must be a positive number or None, not {config.clip_grad!r}.")
    if config.amp_dtype not in list(AMP_DTYPES):
        raise InputError(f"amp_dtype must be one of {', '.join(AMP_DTYPES)}, not {config.amp_dtype!r}.")
    for key in FRACTIONS:
        if not (isinstance(value := config.get(key, 0), int | float) and 0 <= value <= 1):
            raise InputError(f"{key} must be a number from 0 to 1, not {value!r}.")
    task = task_of(config)
    if config.batch_size % world:
        raise InputError(f"batch_size={config.batch_size} cannot be shared evenly among {world} GPUs.")
    if config.mix_prob and task.domain == "objects":
        raise InputError("mix_prob joins clouds but not their categories, so it is only for scenes.")
    if require_count("test_votes", config.get("test_votes", 0), least=0) and not task.labels_clouds:
        raise InputError(f"Voting is for classification, and this config's task is {config.task}.")
    if config.get("test_corruptions") and task.domain != "objects":
        raise InputError("The corruptions are made for single objects, and this config's model takes scenes.")
    _check_classes(config)
    for split in splits_of(config):
        for name in (step["type"] for step in split.get("transform") or ()):
            if name in AUGMENTATIONS and name not in TRANSFORMS:
                raise InputError(f"{name} changes whole batches: list it in `augment`, not in a split's `transform`.")
        if split["type"] in READERS and not split.get("test_mode"):
            check_choice(READERS, reader_config(split), "data set")


def _check_classes(config: Config) -> None:
    count = len(config.data.get("names", ()))
    outputs = config.model.get("head", config.model).get("num_classes", count)
    for key, value in (("data.num_classes", config.data.get("num_classes", count)), ("the model", outputs)):
        if value != count:
            raise InputError(f"data.names lists {count} classes, but {key} has {value}.")
    for split in splits_of(config):
        is_fold = "way" in split  # which has only some of its class_names
        if not is_fold and list(split.get("class_names", config.data.get("names", ()))) != list(
            config.data.get("names", ())
        ):
            raise InputError("Each split's class_names must be the same as data.names.")


def check_standalone(config: Config) -> None:
    """Refuse, by name, whatever needs Pointcept."""
    if not has_dm3d_trainer(config):
        raise InputError(f"The trainer {config.get('train', {}).get('type')!r} needs --engine pointcept, and CUDA.")
    check_settings(config)
    for key in ("mix_prob", "enable_wandb"):
        if config[key]:
            raise InputError(f"{key}={config[key]} needs --engine pointcept.")
    for split in splits_of(config):
        check_choice(READERS, reader_config(split), "data set")
        for transform in split.get("transform") or ():
            check_choice(TRANSFORMS, transform, "transform")
