"""All the words that anyrec knows.

The tables of whole names may choose a reading, and the manual prints them. The loose words below them may only refuse
one, or order the advice.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

from anyrec.roles import Boxes, Role
from anyrec.schema import IMAGE_SUFFIXES, Field

SPLITS = {
    "train": ("train", "training", "trn"),
    "trainval": ("trainval", "traindev"),
    "val": ("val", "valid", "validate", "validation"),
    "dev": ("dev", "devel", "development"),
    "eval": ("eval", "evaluation"),
    "test": ("test", "testing", "tst", "testdev", "devtest"),
    "holdout": ("holdout", "heldout"),
    "query": ("query",),
    "gallery": ("gallery",),
}
TRAINING = frozenset({"train", "trainval"})
ALL_SPLITS = "all"  # as in TensorFlow Datasets and Hugging Face's `datasets`

# Folders or parts of keys with these names are the fields of one sample, in any case and also in the plural.
INPUTS = ("image", "img", "jpegimage", "rgb", "input", "lr", "lq")
TARGETS = (
    "mask",
    "label",
    "annotation",
    "segmentationclass",
    "segmentationobject",
    "trimap",
    "depth",
    "target",
    "gt",
    "hr",
    "hq",
)

# Among several images or labels, these lead. A dataset's class names are those of the second.
MAIN_IMAGE = "image"
MAIN_LABEL = "label"
# Fields with these names have a role where their values can: in any case, also in the plural or with a split's name or
# an image's suffix.
IMAGE_FIELDS = ("image", "img", "rgb", "lr", "lq", "hr", "hq", "depth", "heatmap")
MASK_FIELDS = ("mask", "seg", "segm", "segmentation", "segmap", "trimap", "segmentation_mask", "seg_mask", "seg_map")
# Grey or palette pictures are masks where one of these is a word of their name, as in `mask_left.png`.
GREY_MASK_WORDS = "mask|seg|segm|segmap|segmentation|trimap|label|annotation|semantic|instance"
IMAGE_OR_MASK_FIELDS = ("gt", "target")  # which get no role
LABEL_FIELDS = ("label", "class", "category", "fine_label", "coarse_label", "annotation")
# Two samples that differ only in these are duplicates.
ID_FIELDS = "id|idx|index|key|uid|uuid|split|subset|fold|labels?_.*"
# These lose a row with each box that is dropped, if they have one for each.
PER_BOX_FIELDS = ("area", "areas", "iscrowd", "crowd", "difficult", "truncated", "occluded", "pose", "scores", "ids")
# These lie on an image whatever their shape, so ops that would leave them behind are refused.
TARGET_FIELDS = ("gt", "hr", "hq", "depth", "heatmap", "bbox", "bboxes", "keypoints", "landmarks")

# With a number, as in demo_7 and layer_7, these name one sample or one field of all.
SAMPLES = (
    "sample|example|item|image|img|frame|patch|tile|slice|scene|clip|video|case|demo|episode|traj|trajectory|event|utt"
    "|mol|id"
)
COLUMNS = "feat|feats|feature|features|field|col|column|var|layer|ch|chan|channel|band|dim|attr|sensor|level|f|v|x|y"
# Groups and arrays that describe the data, where they are not as long as it is.
METADATA_GROUPS = "meta|metadata|meta_data|config|settings|stats|statistics"
NAME_LISTS = "classes|list_classes|(?:class|label|category|feature)_?names|categories|vocab|vocabulary|synsets"
# Records that count the samples, and the last words of those that count a part of them, such as a video's frames.
COUNT_KEYS = ("__len__", "length", "num_examples", "num-samples", "num_samples", "num_images")
COUNT_ENDINGS = ("length", "_len", "-len", "count", "frames")
SHAPE_FIELDS = ("meta", "shape", "size", "dims")  # which may spell the shapes of bare pixels
# Records that describe the others. The first are whole keys, and the second their last words.
USUAL_KEYS = ("__keys__", "__len__", "length", "num_examples", "num-samples", "num_samples", "metadata")
BOOKKEEPING = (
    "len(?:gth)?s?|size|count|total|num|keys|ids|index|info|meta(?:data)?|config|version|shape|dtype"
    "|class(?:es|names)|names|mean|std|stats|attrs|attributes|description|format|nextid|vocab"
)
# Tables with these names give each sample's split by its number: CUB-200-2011's, and CelebA's.
SPLIT_TABLES = {"train_test_split": ("test", "train"), "list_eval_partition": ("train", "val", "test")}
# The Hub's folders have a table of this name, whose column `file_name` names the files.
HUB_TABLE = "metadata"
HUB_COLUMN = "file_name"
HUB_CLASSES = ("category", "category_id", "label")  # the members of `objects` that may hold their classes

# Systems and tools leave these behind, as they do hidden files.
LITTER = (
    "__MACOSX",
    "__pycache__",
    "$RECYCLE.BIN",
    "System Volume Information",
    "@eaDir",
    "#recycle",
    "lost+found",
    "_temporary",
    "_SUCCESS",
    "Thumbs.db",
    "desktop.ini",
)
SEARCHED_AT_ONCE = 256
NOTES = ("readme", "license", "licence", "copying", "citation")

SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aif", ".aiff", ".au", ".sph")
VIDEO_SUFFIXES = (".mp4", ".webm", ".avi", ".mkv", ".mov", ".mpg", ".mpeg")
TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".jsonl", ".parquet")
DOCUMENT_SUFFIXES = (
    *TABLE_SUFFIXES,
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".md",
    ".pdf",
    ".html",
    ".log",
    ".py",
    ".sh",
    ".m",
)

_LITTER = re.compile(rf"/(?:\.(?!\.?(?:/|$))|(?:{'|'.join(map(re.escape, LITTER))})(?:/|$))", re.IGNORECASE)
_NOTE_START = re.compile(rf"/(?:{'|'.join(NOTES)}|__)", re.IGNORECASE)
_NOTE = re.compile(rf"(?:.*/)?(?:{'|'.join(NOTES)}|__\w+__)(?:\.(?:txt|md|rst|html|pdf|cff))?", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"\.(?:png|tiff?|bmp|gif|npy)$", re.IGNORECASE)
_FIELD_NAME = re.compile(rf"(?:({'|'.join(INPUTS)})|{'|'.join(TARGETS)})s?", re.IGNORECASE)
_SAMPLE = re.compile(
    rf"(?:(?:.*[_ -])?(?:{SAMPLES})[_ -]?)?\d+(?:[_-]\d+)*"
    r"|(?=.*\d).*(?:[0-9a-f]{8}|\d{6}).*",  # a long id
    re.IGNORECASE,
)
_COLUMN = re.compile(rf"(?:.*[_/ -])?(?:{COLUMNS})[_ -]?\d+", re.IGNORECASE)
_METADATA = re.compile(rf"(?:.*/)?(?:_*(?:{METADATA_GROUPS})_*/.*|{NAME_LISTS})", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    rf"(?:.*[_./ -])?(?:{BOOKKEEPING})|num[_-]\w+"
    r"|_*(?:n|nb|num|total)[_-]?(?:samples|examples|images|imgs|items|records|entries|frames|classes|data)",
    re.IGNORECASE,
)


def is_sample_name(path: str) -> bool:
    """Tell whether a path ends in a number, a long id, a file's name, or a sample's word with a number."""
    name = path.rpartition("/")[2]
    if name.isdecimal():
        return True
    return bool(_SAMPLE.fullmatch(name)) or name.lower().endswith((*IMAGE_SUFFIXES, *SOUND_SUFFIXES, *VIDEO_SUFFIXES))


def is_column_name(path: str) -> bool:
    """Tell whether a path ends in a field's word with a number."""
    return bool(_COLUMN.fullmatch(path))


def is_metadata_name(path: str) -> bool:
    """Tell whether an array is a list of names, or lies in a group of metadata."""
    return bool(_METADATA.fullmatch(path))


def is_bookkeeping_name(key: str) -> bool:
    """Tell whether a record is named for a count or another fact of the whole database."""
    return bool(_BOOKKEEPING.fullmatch(key))


def is_litter(path: str) -> bool:
    """Tell whether a relative path is hidden or a system's own, or lies in such a folder."""
    return bool(_LITTER.search("/" + path))


def _among(paths: Sequence[str], sign: re.Pattern[str], is_one: Callable[[str], bool]) -> set[str]:
    """Test only the runs of paths that show a sign, since one search of a run is quicker than one of each path."""
    runs = (paths[at : at + SEARCHED_AT_ONCE] for at in range(0, len(paths), SEARCHED_AT_ONCE))
    return {path for run in runs if sign.search("/" + "/".join(run)) for path in run if is_one(path)}


def without_litter(paths: Sequence[str]) -> list[str]:
    """Return the paths that are no litter."""
    litter = _among(paths, _LITTER, is_litter)
    return [path for path in paths if path not in litter]


def notes_among(paths: Sequence[str]) -> set[str]:
    """Return the paths that are notes."""
    return _among(paths, _NOTE_START, is_note)


def is_note(path: str) -> bool:
    """Tell whether a file is named like a README or a licence."""
    return bool(_NOTE.fullmatch(path))


def is_image(name: str) -> bool:
    """Tell whether a file is named like an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def recording_role(name: str) -> Role | None:
    """Return "audio" or "video" for a file that is named like one."""
    if name.lower().endswith(SOUND_SUFFIXES):
        return "audio"
    if name.lower().endswith(VIDEO_SUFFIXES):
        return "video"
    return None


def is_json_lines(name: str) -> bool:
    """Tell whether a file is named like JSON Lines, which may be compressed."""
    return bool(re.search(r"\.(?:jsonl|ndjson)(?:\.(?:gz|bz2|xz))?$", name, re.IGNORECASE))


def is_field_name(name: str) -> bool:
    """Tell whether a name is in the table of fields. It may name its split too, as `train_masks` and `imagesTr` do."""
    return bool(_FIELD_NAME.fullmatch(_without_split(name)))


def is_input_name(name: str) -> bool:
    """Tell whether a name is that of a field which the others label."""
    found = _FIELD_NAME.fullmatch(_without_split(name))
    return bool(found and found[1])


def role_by_name(name: str, field: Field, *, is_grey: bool = False) -> Role | None:
    """Return the role of a field that nobody has given one. A label of two axes is a mask."""
    words = _CAMEL_CASE.findall(name)
    if is_grey and any(re.fullmatch(f"(?:{GREY_MASK_WORDS})s?", word, re.IGNORECASE) for word in words):
        return "mask"
    name = _without_split(_IMAGE_SUFFIX.sub("", name)).lower()
    spellings = {name, name.removesuffix("s"), name.removesuffix("es")}
    is_array = field.kind == "array"
    is_plane = is_array and len(field.shape or ()) == 2
    is_whole = str(field.dtype).startswith(("int", "uint", "bool"))
    is_label = not spellings.isdisjoint(LABEL_FIELDS)
    if is_array and name in MASK_FIELDS:  # the plural may hold a mask for each object
        return "mask"
    if (is_plane or field.kind == "picture") and spellings.intersection(MASK_FIELDS):
        return "mask"
    if is_label and is_plane and is_whole:
        return "mask"
    if field.kind == "picture" and spellings.intersection(IMAGE_OR_MASK_FIELDS):
        return None
    if field.kind == "picture" or (is_array and spellings.intersection(IMAGE_FIELDS)):
        return "image"
    if name == "boxes" and field.kind in ("array", "object"):
        return Boxes("xyxy", relative=None)
    if field.classes or (is_label and field.kind in ("number", "array")):
        return "label"
    if is_label and "annotation" not in spellings and field.kind in ("text", "object"):  # which may hold anything
        return "label"
    return None


def is_id_name(name: str) -> bool:
    """Tell whether a field is in the table of those that are no part of a sample's content."""
    return bool(re.fullmatch(ID_FIELDS, name, re.IGNORECASE))


def with_usual_roles(schema: Mapping[str, Field]) -> dict[str, Field]:
    """Return the schema with the roles that go by name, for the fields that have none."""
    return {name: field.with_role(field.role or role_by_name(name, field)) for name, field in schema.items()}


def main_label(schema: Mapping[str, Field]) -> str | None:
    """Name the field that a dataset's class names go by: `label`, `classes`, the only label, or the only mask."""
    labels = [name for name, field in schema.items() if field.role == "label" and field.kind != "text"]
    if MAIN_LABEL in labels and schema[MAIN_LABEL].kind == "number":
        return MAIN_LABEL
    if "classes" in labels:
        return "classes"
    found = labels or [name for name, field in schema.items() if field.mask]
    return found[0] if len(found) == 1 else None


def _without_split(name: str) -> str:
    return _SPLIT_AT_AN_END.sub("", _spelled_out(name))


# Loose words.

_SPLIT_OF = {spelling: split for split, spellings in SPLITS.items() for spelling in spellings}
_SPLIT_WORD = re.compile(
    rf"(?:mini|sub|x|y)?({'|'.join(_SPLIT_OF)})"
    r"(?:sets?|data|dataset|split|images|imgs|labels|annot|list|db|lmdb|[abxy])?"
)
_SPLIT_AT_AN_END = re.compile(r"^(?:{0})[-_ ]|[-_ ](?:{0})$".format("|".join(_SPLIT_OF)), re.IGNORECASE)
_TWO_WORDS = re.compile(r"(?<![a-z])(?:(train)[-_ +]?(val)|(hold|held)[-_ ]?(out))(?![a-z])", re.IGNORECASE)
_SHORT_SPLIT = re.compile(r"(?:^|(?<=/))(images|labels|[xy])_?(tr|te|ts|va)(?![a-z])", re.IGNORECASE)  # imagesTr, y_te
_SHORT_SPLITS = {"tr": "train", "te": "test", "ts": "test", "va": "val"}
_CAMEL_CASE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # MJTrain
_ONE_CASE = re.compile(r"[A-Z]{2,}|[A-Z]?[a-z]+")  # VOCtest
_FILLER = re.compile(r"[\W\d_]|sets?|data|split|images?|imgs?|labels?|masks?|seg|ilsvrc|bounding_box", re.IGNORECASE)

_FIELD_WORDS = frozenset(
    """
    a albedo alpha ann anno annotation attr audio b bbox bicubic blur blurred blurry box caption class cls color data
    degraded depth disp disparity edge emb embedding feat feature flow frame gt haze hazy high hq hr id im image img in
    input ir jpeg jpg json key keypoint label lbl left length lidar low lq lr map mask matte mel meta name norain normal
    npy num original out output path photo png point pose raw ref rgb right score seg segmentation sem semantic shape
    sharp size sketch source spec src sr target text tgt thermal token trimap txt value wav x y
    """.split()  # noqa: SIM905
)
_PICTURES = re.compile(r"(?:image|img|photo|frame)s?(?:_\d+)?$|^rgb$|^leftImg8bit$", re.IGNORECASE)
_ANNOTATIONS = re.compile(r"mask|label|annotation|^segs?$|segmentation|trimap|^gt|ground[-_ ]?truth", re.IGNORECASE)
_NO_CLASS = re.compile(
    r"(?:.*[-_ ])?(?:masks|labels|annotations?|segmentations?|trimaps|gts?|ground[-_ ]?truths?|[hl][rq]|images|imgs)"
    r"(?:[-_ ].*)?|jpegimages|leftImg8bit|gtFine|x\d"
    r"|(?:.*[-_ ])?(?:part|batch|chunk|shard|fold|split|set|seq|sequence|video|clip|scene|scan|case|patient|episode)"
    r"[-_ ]?\d+",
    re.IGNORECASE,
)
_BATCH = re.compile(r"(?<![a-z])(?:batch|shard|chunk|part|ubyte)(?![a-z])", re.IGNORECASE)
_LONGEST_FIRST = "|".join(sorted(_SPLIT_OF, key=len, reverse=True))
_ANY_SPLIT = re.compile(rf"[-_. ]?(?:{_LONGEST_FIRST})(?:\d{{4}}(?=[-_]))?", re.IGNORECASE)  # perhaps with a year
_LABELS = re.compile("label|target|annot|caption", re.IGNORECASE)


def without_split_word(name: str) -> str:
    """Return a name that speaks of a split as it is in all splits: `x` for `x_train`, and `X` for `Xtr`."""
    name = _spelled_out(name)
    for found in _ANY_SPLIT.finditer(name):
        if split_of(found[0]) == split_of(name):
            return (name[: found.start()] + name[found.end() :]).strip("-_.: ")
    return name


def sounds_like_labels(name: str) -> bool:
    """Tell whether a record's name suggests that it holds something of each sample."""
    return bool(_LABELS.search(name))


_COUNTER = re.compile(r"(?:part|shard|chunk|batch|file|episode)[-_.]?$", re.IGNORECASE)
_BEFORE_VARIANT = re.compile(r"(?:(?<![a-z])(?i:[vxr]|ver|version|rev|res|scale|fold)[-_]?|[a-z][VX]|\d\.)$")
_AFTER_VARIANT = re.compile(r"(?:x|px?|k)(?![a-z])|\.\d", re.IGNORECASE)
_PLAIN_FILE = re.compile(
    r".*\.(jpe?g|png|webp|gif|tiff?|bmp|ppm|wav|flac|mp[34]|txt|[ct]sv|jsonl?|ya?ml|xml|html?|md|log|py|sh|np[yz]|pth?)",
    re.IGNORECASE,
)


def is_plain_file(name: str) -> bool:
    """Tell whether a file is named like a common kind that is no container of samples."""
    return bool(_PLAIN_FILE.fullmatch(name))


def sounds_like_a_counter(before: str) -> bool:
    """Tell whether the text before a number in a name says that it counts files."""
    return bool(_COUNTER.search(before))


def sounds_like_a_variant(before: str, after: str) -> bool:
    """Tell whether the texts around a number in a name suggest a version or a size, as in `v2`, `1.0.0` and `4x`."""
    return bool(_BEFORE_VARIANT.search(before) or _AFTER_VARIANT.match(after))


def split_of(name: str) -> str | None:
    """Return the split that a name speaks of, or the last of several. Those outside `TRAINING` are held out.

    Only whole words count: "train2017", "x_valid.h5" and "testA" name splits, "contest" and "pretrained" do not.
    """
    splits = splits_of(name)
    if not splits:
        return None
    return splits[-1]


def splits_of(name: str) -> list[str]:
    """Return every split that a name or a relative path speaks of, in order."""
    name = _spelled_out(name)
    return _splits_among(_CAMEL_CASE.findall(name)) or _splits_among(_ONE_CASE.findall(name))


def _spelled_out(name: str) -> str:
    name = _SHORT_SPLIT.sub(lambda found: f"{found[1]}_{_SHORT_SPLITS[found[2].lower()]}", name)
    return _TWO_WORDS.sub(lambda found: "".join(found.groups("")).capitalize(), name)


def _splits_among(words: list[str]) -> list[str]:
    matches = (_SPLIT_WORD.fullmatch(word.lower()) for word in words)
    return [_SPLIT_OF[match[1]] for match in matches if match]


@lru_cache(maxsize=4096)
def is_only_a_split(name: str) -> bool:
    """Tell whether a name is a split's and says little more, as `val2017` does and `test tube` does not."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", _spelled_out(name))
    return bool(split_of(name)) and len(_FILLER.sub(" ", spaced).split()) == 1


def sounds_like_a_field(name: str) -> bool:
    """Tell whether all words of a name are often those of a field."""
    words = re.findall("[a-z]+", re.sub(r"\.\w+$", "", name.lower().lstrip(".")))
    return all({word, word.removesuffix("s"), word.removesuffix("es")} & _FIELD_WORDS for word in words)


def sounds_like_a_batch(name: str) -> bool:
    """Tell whether a file's name suggests that it holds many samples."""
    return bool(_BATCH.search(name)) or is_only_a_split(name.partition(".")[0].rstrip("0123456789_-") or "0")


def unlike_classes(names: Collection[str]) -> list[str]:
    """Return the siblings that sound like fields, parts or a held-out split. Beside `no_mask`, `mask` does not."""
    has_pictures = any(map(_PICTURES.fullmatch, names))
    return sorted(
        name
        for name in names
        if _NO_CLASS.fullmatch(name)
        or (has_pictures and _ANNOTATIONS.search(name))
        or (is_only_a_split(name) and split_of(name) in ("val", "test", "eval", "holdout"))
    )
