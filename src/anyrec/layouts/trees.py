"""Sorts a tree of files into samples, the same way in a folder, a zip and a tar."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from anyrec.errors import DataError, FormatError
from anyrec.keys import as_bytes
from anyrec.layouts import doubts
from anyrec.layouts.decide import AmbiguousError, Choice, Ground, Mixing, Reading, decide
from anyrec.layouts.names import (
    ALL_SPLITS,
    TABLE_SUFFIXES,
    is_field_name,
    is_input_name,
    notes_among,
    sounds_like_a_batch,
)
from anyrec.layouts.patterns import MAX_FIELDS, Pattern, apply_pattern, as_literal, key_order, names_of
from anyrec.layouts.splits import class_order, label_in, one_split, subfolders
from anyrec.layouts.stems import ByStem, FieldRows, Mains, Paths, grouped, mains_of, stem_of, stems_of, top_folder
from anyrec.lazy import cached_property

IN_EMPTY_FOLDER = " "  # the name that stands for an empty folder's files
_ONE_FOLDER = re.compile(r"([^{}*]*/)?\{key\}")


@dataclass(frozen=True)
class TreeRequest:
    """What the caller and the container say about a tree."""

    where: str
    pattern: str | None = None
    split: str | None = None
    is_folder: bool = False  # whose pictures have their paths for keys
    keeps_top: bool = False  # whether stems keep a folder that holds everything, as WebDataset's do
    lone_folder_is_class: bool = False  # as other splits or shards show
    rows: Collection[int] | None = None  # the files that a table names. Doubts then only withhold the labels.
    archives: Collection[str] = ()  # the folders that are archives inside the tree
    is_dataset: Callable[[str], bool] = lambda path: False  # by its name


@dataclass(frozen=True)
class TreeLayout:
    """A tree's samples."""

    keys: list[str]
    samples: list[FieldRows]
    by: str  # "stem", "folder" or "pattern": what names the fields
    labels: list[str] = field(default_factory=list)  # each sample's class, if they have any
    classes: list[str] = field(default_factory=list)  # sorted, and with the empty folders
    label_pattern: str = ""  # finds the classes of other splits. Without labels, it finds those beside a lone folder.
    lone_folder: str = ""
    split: str | None = None

    @cached_property
    def fields(self) -> list[str]:
        """The fields' names, the main one first."""
        names = list(dict.fromkeys(chain.from_iterable(self.samples)))
        if self.by == "folder":
            return names
        return sorted(names, key=lambda name: (name not in ("image", ""), not is_input_name(name), name))


def read_tree(names: Sequence[str], empty_folders: Sequence[str], request: TreeRequest) -> TreeLayout:
    """Return the samples among these paths, or raise a ChoiceError. Of two equal paths, the later counts."""
    everything = [*names, *(f"{folder}/{IN_EMPTY_FOLDER}" for folder in empty_folders)]
    paths = dict(enumerate(everything))
    if request.rows is not None:
        paths = {row: names[row] for row in sorted(request.rows)}
    pattern = request.pattern or ""
    folder = _ONE_FOLDER.fullmatch(pattern)
    chosen = None
    if request.split or not (pattern or request.rows):
        chosen = _in_split(paths, request)
    spellings = [paths] if chosen is None else [chosen, {row: paths[row] for row in chosen}]
    if pattern and not folder:
        layout = _by_pattern([_files_among(spelled, len(names)) for spelled in spellings], Pattern(pattern), request)
    else:
        start = pattern.removesuffix("{key}")
        paths = spellings[0]
        if start:
            inside = ({row: path for row, path in spelled.items() if path.startswith(start)} for spelled in spellings)
            paths = next(filter(None, inside), {})
            _in_split(paths, replace(request, split=None))
        layout = _Tree(paths, len(names), request, everything).decided()
    if len(layout.fields) > MAX_FIELDS:
        raise FormatError(f"{request.where}: its files make over {MAX_FIELDS} fields; say what they mean with pattern=")
    return replace(layout, split=request.split if chosen is not None else None)


def _in_split(paths: Paths, request: TreeRequest) -> dict[int, str] | None:
    rows = list(paths)
    chosen = one_split(list(paths.values()), request.split, request.where)
    return chosen and {rows[at]: path for at, path in chosen.items()}


def _files_among(paths: Paths, count: int) -> dict[int, str]:
    """Leave out the empty folders, the files that later ones replace, and the notes that are no sample's own."""
    latest = {path: row for row, path in paths.items() if row < count}
    notes = notes_among(list(latest))
    if notes:
        stems = set(map(stem_of, latest.keys() - notes))
        latest = {path: row for path, row in latest.items() if path not in notes or stem_of(path) in stems}
    return dict(zip(latest.values(), latest, strict=True))


class _Tree:
    """Makes the readings of files that no pattern sorts."""

    def __init__(self, paths: Paths, count: int, request: TreeRequest, everything: Sequence[str]) -> None:
        self._request = request
        self._files = _files_among(paths, count)
        if not self._files:
            raise DataError(f"{request.where} holds no files{f' that match {request.pattern}' * bool(request.pattern)}")
        self._replaced = {row: path for row, path in paths.items() if row not in self._files and row < count}
        self._empty = [path for row, path in paths.items() if row >= count]
        self._omitted = dict(enumerate(everything)) if request.rows is not None else {}
        self._mains = mains_of(self._files)
        self._stems = stems_of(self._files)
        self._top = top_folder(self._mains.paths.values())
        self._below = [path.removeprefix(self._top) for path in self._mains.paths.values()]
        self._folders = subfolders(self._below)

    def decided(self) -> TreeLayout:
        """Return the reading that has a ground."""
        request = self._request
        is_forced = request.pattern == "{key}"
        by_folder = not is_forced and self._by_folder()
        readings = by_folder or [self._by_stem(is_forced)]  # which has the weaker ground
        if is_forced or request.rows is not None:
            readings = [replace(reading, doubt="") for reading in readings]
        if readings[-1].doubt:
            readings += map(Reading, self._offers())
        layout = decide(request.where, readings)
        if not (request.pattern or request.split or request.rows):
            doubt = doubts.against_one_split(self._left_out(layout.samples))
            if doubt:
                raise AmbiguousError(f"{request.where}: {doubt}", [Mixing(split=ALL_SPLITS)])
        return layout

    def _left_out(self, samples: Sequence[FieldRows]) -> list[str]:
        if len(samples) == len(self._files) and not self._replaced:
            return []
        used = set(chain.from_iterable(map(dict.values, samples)))
        return [path for row, path in self._files.items() if row not in used]

    def _by_stem(self, is_forced: bool) -> Reading[TreeLayout]:
        """The reading of ImageFolder and WebDataset: files that share a stem are a sample, and folders are classes."""
        groups = grouped(self._files, self._stems, self._mains)
        sizes = set(map(len, groups.samples))
        has_folders = bool(self._folders)
        has_label = "cls" in chain.from_iterable(groups.samples)
        no_classes = has_folders and self._against_classes(is_bare=sizes <= {1})
        if is_forced and all("/" in path for path in self._below):
            no_classes = ""
        doubt = groups.doubt or self._against_leaving_out(groups) or self._against_samples(groups)
        if not has_label:
            has_companions = all(not self._mains.paths.keys() >= set(own.values()) for own in groups.samples)
            doubt = doubt or doubts.against_lone_files(doubts.pairings(self._below))
            if no_classes and 1 in sizes:  # else it is a WebDataset
                doubt = doubt or no_classes
            if groups.has_twins and has_folders and not has_companions:
                doubt = doubt or f"{groups.stems[0]} is there in two formats, which may be one sample or two"
        has_views = self._mains.kind and len(self._mains.paths) > len(groups.samples)
        is_labelled = (has_folders or self._is_lone_class()) and not (no_classes or has_label or has_views)
        return Reading({}, Ground.CONVENTION, lambda: self._stem_layout(groups, is_labelled), doubt)

    def _is_lone_class(self) -> bool:
        """Tell whether the folder of all samples is a class, as other splits show, or the files that a table omits."""
        if not self._top or self._request.lone_folder_is_class:
            return bool(self._top)
        parent = _parent(self._top)
        mains = mains_of(self._omitted).paths.values()
        beside = [path.removeprefix(parent) for path in mains if path.startswith(parent)]
        return len(subfolders(beside).get("", ())) > 1 and not doubts.against_classes(beside, ())

    def _against_classes(self, *, is_bare: bool) -> str:
        classes = self._folders[""]
        archives = [name for name in classes if self._top + name in self._request.archives]
        if archives and not (is_bare and re.search("[A-Za-z]", "".join(archives))):
            return f"the archives such as {min(archives)} may be shards, and no classes"
        rest = (path for row, path in self._files.items() if row not in self._mains.paths)
        others = subfolders(rest).get(self._top, set()) - classes
        return doubts.against_classes(self._below, others)

    def _against_leaving_out(self, groups: ByStem) -> str:
        rest = Counter(path[len(stem_of(path)) :] for path in self._left_out(groups.samples))
        for suffix, count in rest.most_common(1):
            if count > max(len(groups.samples), 2):
                return f"{count} files that end in {suffix!r} would be left out for {len(groups.samples)} others"
        return ""

    def _against_samples(self, groups: ByStem) -> str:
        """Files of no known kind may hold many samples each."""
        if self._mains.kind or any(len(sample) > 1 for sample in groups.samples[:1]):
            return ""
        for path in self._mains.paths.values():
            if (
                self._request.is_dataset(path)
                or path.endswith(TABLE_SUFFIXES[1:])
                or sounds_like_a_batch(path.rpartition("/")[2])
            ):
                return f"{path} may hold many samples, and be none itself; unpack it, and open it by itself"
        if len({suffix for sample in groups.samples for suffix in sample}) > 1:
            return "its files are of several kinds, and do not pair up"
        return ""

    def _stem_layout(self, groups: ByStem, is_labelled: bool) -> TreeLayout:
        stems, samples = self._with_repeats(groups)
        top = self._top
        parent = _parent(top)
        is_flat = not any("/" in stem[len(top) :] for stem in stems)
        if is_flat and is_labelled:
            top = parent
        if self._has_paths_for_keys(stems, samples, is_flat and not is_labelled):
            mains = [self._files[own["image"] if "image" in own else min(own.values())] for own in samples]
            order = sorted(range(len(mains)), key=mains.__getitem__)
            samples = [samples[at] for at in order]
            keys = below = [mains[at].removeprefix(top) for at in order]
        else:
            below = [stem.removeprefix(top) for stem in stems]
            keys = stems if self._request.keeps_top else below
        layout = TreeLayout(keys, samples, "stem")
        if is_labelled:
            return self._labelled(layout, below, top)
        if is_flat and not (self._request.pattern or "").startswith(top):
            return replace(layout, label_pattern=_label_pattern(parent), lone_folder=top[len(parent) : -1])
        return layout

    def _has_paths_for_keys(self, stems: Sequence[str], samples: Sequence[FieldRows], is_flat: bool) -> bool:
        """Tell whether samples go by their sorted paths, as in ImageFolder. Saved states depend on each condition."""
        has_repeats = self._replaced and any(row in self._replaced for own in samples for row in own.values())
        if self._mains.kind != "image" or has_repeats:
            return False
        if self._request.is_folder or len(set(stems)) < len(stems):
            return True
        has_companions = len(samples) < 0.75 * sum(map(len, samples))
        has_dots = any("." in stem.rpartition("/")[2] for stem in stems)
        return not has_companions and (has_dots or not is_flat)

    def _with_repeats(self, groups: ByStem) -> tuple[list[str], list[FieldRows]]:
        """Add the earlier samples of a key that comes again with all its files, as WebDataset groups neighbours."""
        earlier = defaultdict(list)
        for row, path in self._replaced.items():
            earlier[path].append(row)
        if not earlier:
            return groups.stems, groups.samples
        found = list(zip(groups.stems, groups.samples, strict=True))
        for stem, sample in list(found):
            versions = [earlier[self._files[row]] for row in sample.values()]
            if len(sample) > 1 and len(set(map(len, versions))) == 1:
                found += [(stem, dict(zip(sample, rows, strict=True))) for rows in zip(*versions, strict=True)]
        if len(found) > len(groups.stems):
            found.sort(key=lambda pair: min(pair[1].values()))
        return [stem for stem, _ in found], [sample for _, sample in found]

    def _labelled(self, layout: TreeLayout, paths: Sequence[str], top: str) -> TreeLayout:
        labels = [path.partition("/")[0] for path in paths]
        classes = sorted(subfolders([*self._empty, *self._omitted.values()]).get(top, set()).union(labels))
        return replace(layout, labels=labels, classes=classes, label_pattern=_label_pattern(top))

    def _by_folder(self) -> list[Reading[TreeLayout]]:
        """The reading in which folders are fields, as `images` and `labels` are."""
        mains = self._mains.paths
        if len(mains) == len(self._files) and not any(map(is_field_name, self._folders.get("", ()))):
            return []
        if not self._folders and top_folder(self._files.values()) == self._top:
            return []
        names = {self._stems[row].rpartition("/")[2] for row in mains}
        related = {row: path for row, path in self._files.items() if self._stems[row].rpartition("/")[2] in names}
        start = len(top_folder(related.values()))
        folders = {row: path[start:].rpartition("/")[0] for row, path in related.items()}
        outer = {row: folder.partition("/")[0] for row, folder in folders.items()}
        return self._with_fields(outer) or self._with_fields(folders)

    def _with_fields(self, folders: Paths) -> list[Reading[TreeLayout]]:
        """Return the reading in which each file belongs to the field of this folder, if it has a ground."""
        mains = self._mains.paths
        by_folder: dict[str, dict[int, str]] = defaultdict(dict)
        for row, folder in folders.items():
            by_folder[folder][row] = self._files[row]
        with_mains = [name for name, own in by_folder.items() if not mains.keys().isdisjoint(own)]
        is_proved = len(with_mains) == 1
        if "" in with_mains or not (is_proved or all(is_field_name(name.rpartition("/")[2]) for name in with_mains)):
            return []
        with_mains.sort(key=lambda name: (-len(mains.keys() & by_folder[name]), not is_input_name(name), name))
        others = sorted(by_folder.keys() - {"", *with_mains})
        samples = _paired({name: by_folder[name] for name in (*with_mains, *others)}, self._stems, self._mains)
        if not samples:
            return []
        inner = top_folder(by_folder[with_mains[0]].values())
        ground = Ground.PROVED if is_proved else Ground.NAMED
        return [Reading({}, ground, lambda: self._folder_layout(samples, inner, is_proved))]

    def _folder_layout(self, samples: dict[str, FieldRows], inner: str, may_have_classes: bool) -> TreeLayout:
        keys = key_order(list(samples))
        layout = TreeLayout(keys, [samples[key] for key in keys], "folder")
        if may_have_classes and any("/" in key for key in keys) and not doubts.against_classes(keys, ()):
            return self._labelled(layout, keys, inner)
        return layout

    def _offers(self) -> list[Choice]:
        """Return the patterns that may be meant, the likeliest first."""
        groups = grouped(self._files, self._stems, self._mains)
        if self._against_samples(groups):
            return []
        below = self._below
        found = doubts.pairings(below)
        likely = [pairs.pattern.text for pairs in found if doubts.against_lone_files([pairs])]
        unlikely = [pairs.pattern.text for pairs in found][:1]
        usual = doubts.class_patterns(below)
        if usual[0].startswith("{key"):
            likely += unlikely
        if likely:
            usual.sort(key=lambda pattern: pattern.startswith("{key"))
        if groups.doubt or groups.has_twins:
            likely.append("{key}.{field:name}")
            usual.append("{key}*")
        offers = [as_literal(self._top) + pattern for pattern in (*likely[:2], *usual, *unlikely)]
        for suffix, count in Counter(path[len(stem_of(path)) :] for path in self._files.values()).most_common(1):
            if count > len(self._mains.paths):
                top = as_literal(top_folder(path for path in self._files.values() if path.endswith(suffix)))
                offers[:0] = [f"{top}{{label}}/{{key:name}}{suffix}", f"{top}{{key}}{suffix}"]
        if self._request.split or not doubts.holds_out(below):
            return [{"pattern": pattern} for pattern in offers]
        apart = [pattern for pattern in offers if not pattern.startswith(as_literal(self._top) + "{")]
        return [*({"pattern": pattern} for pattern in apart), *(Mixing(pattern=p) for p in offers if p not in apart)]


def _parent(folder: str) -> str:
    return folder[: folder[:-1].rfind("/") + 1]


def _label_pattern(top: str) -> str:
    return as_literal(top) + "{label}/{key}"


def _paired(by_folder: dict[str, dict[int, str]], stems: Paths, mains: Mains) -> dict[str, FieldRows] | None:
    """Return the samples of the first folder with their files in the others, if that accounts for all main files."""
    samples: dict[str, FieldRows] = {}
    has_partners = False
    for number, (folder, own) in enumerate(by_folder.items()):
        top = top_folder(own.values())
        innermost = top[len(_parent(top)) : -1]
        field_name = innermost if is_field_name(innermost) else folder.rpartition("/")[2]
        suffixes = {row: "" if row in mains.paths else path[len(stems[row]) :].lower() for row, path in own.items()}
        has_several = len(set(suffixes.values())) > 1
        for row in own:
            key = stems[row].removeprefix(top)
            if not number:
                samples.setdefault(key, {})
            has_partners |= bool(number) and key in samples
            name = field_name + suffixes[row] * has_several
            if key in samples and name not in samples[key]:
                samples[key][name] = row
            elif row in mains.paths:
                return None
    return samples if has_partners else None


def _by_pattern(spellings: Sequence[Paths], pattern: Pattern, request: TreeRequest) -> TreeLayout:
    """Sort the files as the caller says. With `split`, the pattern may leave the split's folder out."""
    matching = ({row: path for row, path in paths.items() if pattern.match(as_bytes(path))} for paths in spellings)
    paths = next(filter(None, matching), spellings[-1])
    mains = mains_of(paths)
    companions: dict[int, FieldRows] = {}
    if not pattern.has_field and (mains.kind or pattern.has_label):
        groups = grouped(paths, stems_of(paths), mains, cuts_at_last_dot=True)
        companions = {row: sample for sample in groups.samples for row in sample.values() if row in mains.paths}
        paths = mains.paths
    rows = list(paths)
    template = apply_pattern(names_of(list(paths.values())), pattern.text, request.where)
    columns = zip(*(column.tolist() for column in template.fields.values()), strict=True)
    samples = [{name: rows[at] for name, at in zip(template.fields, own, strict=True) if at >= 0} for own in columns]
    keys = [key.decode(errors="surrogateescape") for key in template.keys.stored()]
    if not pattern.has_field:
        keys = [paths[sample[""]] for sample in samples]
    layout = TreeLayout(keys, samples, "pattern")
    if companions:
        layout = TreeLayout(keys, [companions[sample[""]] for sample in samples], "stem")
    if not pattern.has_label:
        return layout
    labels = [str(label_in(pattern, paths[next(iter(sample.values()))])) for sample in samples]
    return replace(layout, labels=labels, classes=class_order(pattern, labels), label_pattern=pattern.text)
