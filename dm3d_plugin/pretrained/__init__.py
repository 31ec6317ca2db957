"""The trained weights that come with the package, by name."""

from pathlib import Path

from ..errors import InputError

FOLDER = Path(__file__).parent


def shipped_weights() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.safetensors"))}


def find_weights(name: str | Path) -> Path:
    """A weights file, or else the shipped weights of that name."""
    path, shipped = Path(name).expanduser(), shipped_weights()
    if path.is_file():
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    raise InputError(
        f"There is no weights file at {path}." + (f" The shipped weights are {', '.join(shipped)}." if shipped else "")
    )
