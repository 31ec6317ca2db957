"""Point Prompt Training over any backbone. Pointcept's models assert that theirs is one of three."""

from typing import Any

from pointcept.models.builder import MODELS

from ..building import Spec


class _Admitted(dict):
    """A backbone's config. The assertion reads the attribute `type`, and the registry builds from the key."""

    type = "PT-v3m1"


@MODELS.register_module("DM3DPPT-v1m1")
class LanguagePrompts(MODELS.get("PPT-v1m1")):  # type: ignore[misc]
    """Its classes are CLIP's embeddings of their names."""

    def __init__(self, backbone: Spec, **options: Any) -> None:
        super().__init__(_Admitted(backbone), **options)


@MODELS.register_module("DM3DPPT-v1m2")
class SeparateHeads(MODELS.get("PPT-v1m2")):  # type: ignore[misc]
    """It has a linear head for each data set."""

    def __init__(self, backbone: Spec, **options: Any) -> None:
        super().__init__(_Admitted(backbone), **options)
