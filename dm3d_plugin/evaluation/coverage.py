"""Says which of a user's files and labels a score or a training run covers."""

from collections.abc import Mapping, Sequence
from typing import Any

from .metrics import Results

LISTED = 4


def coverage_of(split: Mapping[str, Any]) -> Results:
    """The entries for metrics.json, from a split's config. A named benchmark has none."""
    if "coverage" not in split:
        return {}
    overlapping = list(dict.fromkeys(name for name, _ in split.get("trained_areas", ())))
    own = {"files": split["file_names"], "ignored_labels": split.get("ignore", []), "partly_scored": overlapping}
    return {**own, **split["coverage"]}


def describe_coverage(split: Mapping[str, Any], verb: str) -> list[str]:
    """Lines for the log. `verb` says what is done with the files, such as "Scoring"."""
    if not (coverage := coverage_of(split)):
        return []
    lines = [f"{verb} {_files(coverage['files'])} in {split['data_root']}."]
    if fields := coverage["label_fields"]:
        ignored = ", ".join(map(str, coverage["ignored_labels"]))
        lines.append(f"Label field: {', '.join(fields)}." + (f" Ignored labels: {ignored}." if ignored else ""))
    lines += [f"Left out, as {reason}: {_files(names)}." for reason, names in coverage["left_out"].items()]
    if overlapping := coverage["partly_scored"]:
        lines.append(f"The areas that overlap training files are left out of {_files(overlapping)}.")
    return lines + ([coverage["note"]] if "note" in coverage else [])


def _files(names: Sequence[str]) -> str:
    listed = ", ".join(names[:LISTED]) + (", ..." if len(names) > LISTED else "")
    return f"{len(names)} file{'s' * (len(names) != 1)}" + (f" ({listed})" if names else "")
