"""Which of a user's files are trained on, which are scored, and why the others are neither."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from ..data.files.cloud import LABEL_NAMES
from ..data.fingerprints import Box, Fingerprint, KnownFiles, in_columns
from ..data.labels import Label, LabelMap, folded, is_usual_field
from ..data.readers.scanning import FileFacts, scan_files
from ..data.readers.splits import Entry, Listing, count_of, seeded_order
from ..errors import InputError

PREDICTED = "written by dm3d predict"
UNLABELLED = "unlabelled"
TRAINED = "trained on, or a copy of a training file"
OVERLAPPED = "inside the area of the training files"
LABEL_ADVICE = "Name the field with --options folder.label=NAME, or its column: folder.label=-1 is the last."


class Selection:
    """A folder's files with their facts. Those that cannot serve are moved to `left_out`, under the reason.

    Args:
        label_field: the user's or the weights'. With None, `choose_field` decides it.
        ignore: labels that do not make a file a labelled one.
    """

    def __init__(self, listing: Listing, scenes: bool, label_field: str | int | None, ignore: Sequence[Label]) -> None:
        self.listing, self.scenes, self.field, self.ignored = listing, scenes, label_field, LabelMap((), ignore)
        self.facts: dict[Entry, FileFacts] = {}
        self.left_out: dict[Entry, str] = {Entry(name, None, None): PREDICTED for name in listing.results}
        self.trained_areas: dict[Entry, list[Box]] = {}

    def scan(self, entries: Sequence[Entry]) -> None:
        new = [entry for entry in entries if entry not in self.facts]
        paths = [self.listing.root / entry.name for entry in new]
        self.facts |= zip(new, scan_files(paths, self.field, self.scenes), strict=True)

    def choose_field(self, training: Sequence[Entry]) -> None:
        """The first usual field that all labelled training files fill. If there is none, each file has its own."""
        self.scan(training)
        filled = [
            {field for field in self.facts[entry].labels if self._labels_in(self.facts[entry], field)}
            for entry in training
        ]
        if any(filled):
            self.field = next((name for name in LABEL_NAMES if all(name in each for each in filled if each)), None)

    def field_of(self, entry: Entry) -> str | None:
        """The field that the reader takes a file's labels from, as in `read_labels`."""
        facts = self.facts[entry]
        if str(self.field).lower() in facts.labels and is_usual_field(self.field):
            return str(self.field).lower()
        return min(facts.labels, key=facts.predicted.__contains__, default=None)

    def labels_of(self, entry: Entry) -> list[Label]:
        """The file's class, or the true labels in it."""
        if self.listing.by_class:
            return [entry.group] if entry.group else []
        field = self.field_of(entry)
        if field is not None and isinstance(problem := self.facts[entry].labels[field], str):
            raise InputError(f"{problem}. {LABEL_ADVICE}")
        return [] if field is None else self._labels_in(self.facts[entry], field)

    def _labels_in(self, facts: FileFacts, field: str) -> list[Label]:
        labels = facts.labels[field]
        never_classified = facts.is_las and field == "classification" and labels == [0]
        if isinstance(labels, str) or field in facts.predicted or never_classified:
            return []
        return [label for label in labels if self.ignored.find(label) != -1]

    def labelled(self, entries: Sequence[Entry], classes: LabelMap | None = None) -> list[Entry]:
        """Those that have true labels, and given `classes` one of those.

        A test folder whose files all hold only 0, or in LAS only 1, has placeholders and not labels.
        """
        self.scan(entries)
        blank = all(
            entry.split == "test" and self.labels_of(entry) in ([], [0], [1] if self.facts[entry].is_las else [])
            for entry in entries
        )
        for entry in entries:
            labels = [label for label in self.labels_of(entry) if classes is None or classes.find(label) is not None]
            if blank or not labels:
                self.left_out[entry] = PREDICTED if self.field_of(entry) in self.facts[entry].predicted else UNLABELLED
        return [entry for entry in entries if entry not in self.left_out]

    def unseen(self, entries: Sequence[Entry], trained: KnownFiles, up: str | None) -> list[Entry]:
        """Those that training did not see. Where a scan overlaps a training file, its area is noted."""
        for entry in entries:
            facts = self.facts[entry]
            positions = facts.anchor_positions
            if trained.copies(facts.fingerprint):
                self.left_out[entry] = TRAINED
            elif boxes := list(trained.overlaps(facts.fingerprint, positions).values()):
                if in_columns(positions, boxes, up).all():
                    self.left_out[entry] = OVERLAPPED
                self.trained_areas[entry] = boxes
        return [entry for entry in entries if entry not in self.left_out]

    def fingerprints(self, entries: Iterable[Entry]) -> list[Fingerprint]:
        return [self.facts[entry].fingerprint for entry in entries]

    def draw(self, entries: list[Entry], fraction: float, seed: int, earlier: KnownFiles) -> list[Entry]:
        """About `fraction` of the files, or of each class's, that the weights to start from did not see.

        Copies and overlapping scans stay together. If that leaves nothing to draw, overlapping ones are parted.
        """
        for joins_overlaps in True, False:
            strata = defaultdict(list)
            for group in self._groups(entries, earlier.by_color, joins_overlaps):
                strata[folded(group[0].group or "") if self.listing.by_class else None].append(group)
            drawn = {each for groups in strata.values() for each in self._draw_from(groups, fraction, seed, earlier)}
            if drawn or not self.scenes:
                break
        return [entry for entry in entries if entry in drawn]

    def _groups(self, entries: list[Entry], by_color: bool, joins_overlaps: bool) -> list[list[Entry]]:
        from scipy.cluster.hierarchy import DisjointSet

        known, joined = KnownFiles(self.fingerprints(entries), by_color), DisjointSet(range(len(entries)))
        stems: dict[str, int] = {}
        for index, entry in enumerate(entries):
            facts = self.facts[entry]
            others = [stems.setdefault(entry.stem, index), *known.copies(facts.fingerprint)]
            if joins_overlaps:
                others += known.overlaps(facts.fingerprint, facts.anchor_positions)
            for other in others:
                joined.merge(index, other)
        return [[entries[index] for index in sorted(group)] for group in joined.subsets()]

    def _draw_from(self, groups: list[list[Entry]], fraction: float, seed: int, earlier: KnownFiles) -> list[Entry]:
        """Whole groups in a seeded order, while they fit and training keeps every label. Else the smallest group."""

        def size(group: list[Entry]) -> int:
            return len({entry.stem for entry in group})

        def labels(group: list[Entry]) -> set[Label]:
            return {folded(label) for entry in group for label in self.labels_of(entry)}

        room = count_of(fraction, sum(map(size, groups)))
        by_name = {group[0].stem: group for group in groups if not any(map(earlier.copies, self.fingerprints(group)))}
        if not (room and by_name) or len(groups) == 1:
            return []
        ranked, drawn = [by_name[name] for name in seeded_order(by_name, seed)], []
        holders = Counter(label for group in groups for label in labels(group))
        for group in ranked:
            if size(group) <= room and all(holders[label] > 1 for label in labels(group)):
                drawn += group
                room -= size(group)
                holders.subtract(labels(group))
        return drawn or min(ranked, key=size)

    def named(self, parts: Collection[str]) -> list[Entry]:
        """The files that have one of these names, or lie in a folder that has."""
        found = []
        for part in parts:
            matches = [
                entry
                for entry in self.listing.entries
                if f"/{PurePosixPath(part)}/" in f"/{entry.name}/" or f"/{entry.stem}".endswith(f"/{part}")
            ]
            if not matches:
                raise InputError(f"folder.val names {part!r}, but {self.listing.root} has no such folder or file.")
            found += matches
        return list(dict.fromkeys(found))

    def settings(self, entries: Sequence[Entry], considered: Collection[Entry]) -> dict[str, Any]:
        """The keys of a split's config. Its `coverage` tells of the `considered` files that it does not have."""
        left_out, considered = defaultdict(list), set(considered)
        for entry, reason in self.left_out.items():
            if entry in considered or reason == PREDICTED:
                left_out[reason].append(entry.name)
        fields = [] if self.listing.by_class else sorted({str(self.field_of(entry)) for entry in entries})
        settings: dict[str, Any] = {
            "file_names": [entry.name for entry in entries],
            "coverage": {"label_fields": fields, "left_out": dict(left_out)},
        }
        if self.scenes:
            settings["trained_areas"] = [[e.name, box] for e in entries for box in self.trained_areas.get(e, ())]
        return settings

    def explain_none(self, entries: Sequence[Entry], purpose: str) -> InputError:
        """The error for `entries` of which none is left."""
        reasons = Counter(self.left_out[entry] for entry in entries)
        message = f"{self.listing.root} has no file to {purpose}"
        if not entries:
            return InputError(f"{message}: it has files for evaluation, but no train folder.")
        message += f": {', '.join(f'{count} {reason}' for reason, count in reasons.items())}."
        if UNLABELLED in reasons and not self.listing.by_class:
            facts = self.facts[next(entry for entry in entries if self.left_out[entry] == UNLABELLED)]
            message += f" The fields of {facts.path.name} are {', '.join(facts.fields) or 'x, y, z'}. {LABEL_ADVICE}"
        return InputError(message)
