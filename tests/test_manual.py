"""Keeps the manual short, its links whole, and its tables equal to the code."""

import re

import pytest

from anyrec.formats.registry import formats
from anyrec.layouts import names
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAX_WORDS = 16_000

TABLES = {
    "splits": "SPLITS",
    "tables of splits": "SPLIT_TABLES",
    "input fields": "INPUTS",
    "target fields": "TARGETS",
    "arrays that are images": "IMAGE_FIELDS",
    "pictures without a role": "IMAGE_OR_MASK_FIELDS",
    "masks": "MASK_FIELDS",
    "masks, as a word in a grey or palette picture's name": "GREY_MASK_WORDS",
    "labels, or masks if integer planes": "LABEL_FIELDS",
    "a row for each of `boxes`": "PER_BOX_FIELDS",
    "what ops may not leave behind": "TARGET_FIELDS",
    "classes in the Hub's `objects`": "HUB_CLASSES",
    "what the audit ignores": "ID_FIELDS",
    "HDF5 samples, with a number": "SAMPLES",
    "HDF5 fields, with a number": "COLUMNS",
    "HDF5 metadata groups": "METADATA_GROUPS",
    "HDF5 lists of names": "NAME_LISTS",
    "LMDB counts": "COUNT_KEYS",
    "LMDB metadata": "USUAL_KEYS",
    "endings of LMDB counts": "COUNT_ENDINGS",
    "last words of LMDB metadata": "BOOKKEEPING",
    "shapes of bare pixels": "SHAPE_FIELDS",
    "notes": "NOTES",
    "litter": "LITTER",
    "pictures": "IMAGE_SUFFIXES",
    "sound": "SOUND_SUFFIXES",
    "video": "VIDEO_SUFFIXES",
    "tables": "TABLE_SUFFIXES",
    "other documents": "DOCUMENT_SUFFIXES",
}
NO_TABLES = {"TRAINING", "ALL_SPLITS", "MAIN_IMAGE", "MAIN_LABEL", "HUB_TABLE", "HUB_COLUMN", "SEARCHED_AT_ONCE"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", text_of(page))


def section(heading):
    return text_of(ROOT / "docs/names.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]


def anchors_of(page):
    """Spells the headings as GitHub does."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def spellings(pattern):
    """Lists the words of a pattern of alternatives, groups and optional letters."""
    found = re.search(r"\(\?:([^()]*)\)(\?)?", pattern) or re.search(r"(\w)(\?)", pattern)
    if not found:
        return set(pattern.replace(".*", "*").split("|"))
    options = found[1].split("|")
    if found[2]:
        options.append("")
    before, after = pattern[: found.start()], pattern[found.end() :]
    return {word for option in options for word in spellings(before + option + after)}


def words_of(constant):
    value = getattr(names, constant)
    if constant == "SPLITS":
        return {word for words in value.values() for word in words}
    if constant == "DOCUMENT_SUFFIXES":
        return set(value) - set(names.TABLE_SUFFIXES)
    if isinstance(value, str):
        return spellings(value)
    return set(value)


def test_the_manual_is_short():
    assert sum(len(text_of(page).split()) for page in PAGES) <= MAX_WORDS


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        assert not anchor or anchor in anchors_of(linked)


def test_the_pages_that_the_source_names_exist():
    named = {page for file in ROOT.glob("src/anyrec/**/*.py") for page in re.findall(r"docs/[\w-]+\.md", text_of(file))}
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def test_the_table_of_names_is_the_codes():
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \|$", section("The table of names"))[1:]
    printed = {meaning: set(re.split("[,;] ", words.replace("`", ""))) for meaning, words in rows}
    assert printed == {meaning: words_of(constant) for meaning, constant in TABLES.items()}


def test_the_table_of_names_is_whole():
    constants = {name for name in vars(names) if name.isupper() and not name.startswith("_")}
    assert constants - NO_TABLES == set(TABLES.values())


def test_the_tables_of_dialects_are_the_codes():
    text = section("Dialects")
    known = {name: {dialect.name for dialect in own.dialects()} for name, own in formats().items()}
    for name in ("LMDB", "RecordIO", "HDF5"):
        table = text.split(f"\n| {name} |")[1].split("\n\n")[0]
        assert set(re.findall(r"(?m)^\| `(\w+)`", table)) == known[name.lower()] - {"raw"}
    assert set().union(*known.values()) <= set(re.findall(r"`(\w+)`", text))
