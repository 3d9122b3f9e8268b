"""Measures anyrec beside its peers. README.md has the method, and docs/speed.md the figures."""

import argparse
import json
import statistics
import struct
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from contenders.turns import listing
from harness import (
    HERE,
    WORK,
    anyrec_command,
    dloc,
    isolate,
    made,
    packed,
    pictures,
    process_turn,
    python_of,
    race,
    ratio,
    remove,
    sh,
    slow_server,
)
from PIL import Image
from PIL.ImageFilter import BoxBlur

from anyrec.dropin import recordio

MAGIC = 0xCED7230A


def im2rec(workload):
    """The images in the bytes that MXNet's packer writes, without anyrec's metadata and checksums."""

    def make(path):
        tree = pictures(workload)
        records = recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
        for at, (name, label) in enumerate(listing(tree)):
            records.write_idx(at, recordio.pack(recordio.IRHeader(0, label, at, 0), (tree / name).read_bytes()))
        records.close()

    return made(f"im2rec_{workload}.rec", make)


def ours(path, job, *flags):
    return "anyrec", "with_anyrec", path, job, *flags


def peers(workload, job, args):
    tree, lmdb = pictures(workload), packed(workload, ".lmdb")
    found = {"usual way": ("usual", "usual_way", tree, lmdb, job)}
    if not args.usual_only:
        found["DALI"] = "dali", "with_dali", tree, im2rec(workload), job
        found["SPDL"] = "spdl", "with_spdl", tree, lmdb, job
        found["Grain"] = "grain", "with_grain", tree, job
        # FFCV has no antialiased resize, so it gets the easier job.
        found["FFCV"] = "ffcv", "with_ffcv", tree, "decode" if job == "decode" else "crop"
    return found


def against(own, others, args):
    return summary(race(own | others, args.turns), [(one, other) for one in own for other in others])


def loaders(workload, job, args):
    own = {
        "anyrec, im2rec's .rec": ours(im2rec(workload), job),
        "anyrec, .rec": ours(packed(workload, ".rec"), job),
        "anyrec, LMDB": ours(packed(workload, ".lmdb"), job),
        "anyrec, cache=True": ours(packed(workload, ".lmdb"), job, "cache"),
    }
    limit = {"decode limit": ("anyrec", "decode_limit", pictures(workload))}
    return against(own, peers(workload, job, args) | limit, args)


def recipe(job, args):
    own = {"anyrec, LMDB": ours(packed("photos", ".lmdb"), job)}
    others = {"torchvision": ("vision", "with_torchvision", pictures("photos"), job)}
    if job == "recipe":
        own["anyrec, im2rec's .rec"] = ours(im2rec("photos"), job)
        others |= peers("photos", job, args)
    return against(own, others, args)


def derived(name, count, change, suffix):
    """Files made from the first photos, in their folders."""

    def make(path):
        for file in sorted(pictures("photos").glob("*/*"))[:count]:
            target = (path / file.relative_to(pictures("photos"))).with_suffix(suffix)
            target.parent.mkdir(parents=True, exist_ok=True)
            change(Image.open(file)).save(target, quality=92)

    return made(name, make)


def segmentation(args):
    images = derived("voc_images", 640, lambda image: image, ".jpg")
    masks = derived(
        "voc_masks", 640, lambda image: image.convert("L").filter(BoxBlur(7)).point(lambda v: v // 52), ".png"
    )
    path = made("voc.lmdb", lambda path: sh(*anyrec_command("pack", images, path, "--with", f"mask={masks}")))
    theirs = {"torchvision": ("vision", "with_torchvision", images, "segmentation", masks)}
    return against({"anyrec": ours(path, "segmentation", "batch=16")}, theirs, args)


def gil(args):
    path = packed("photos", ".lmdb")
    return against({"anyrec": ours(path, "gil")}, {"one core": ours(path, "gil", "one")}, args)


def gil_share(path, job, *flags, seconds=4, rate=200):
    """The share of the processor's time in which a thread holds the GIL, by py-spy's samples."""
    command = [sys.executable, HERE / "contenders/with_anyrec.py", path, job, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as loading:
        loading.stdin.write(b"\n" * 1000)
        loading.stdin.flush()
        loading.stdout.readline()  # the second epoch is the one that counts
        times = psutil.Process(loading.pid).cpu_times
        before, start = sum(times()[:2]), time.perf_counter()
        spy = Path(python_of("tools")).with_name("py-spy")
        options = "--gil", "--nonblocking", "--format", "raw", "--rate", rate, "--duration", seconds
        sh(spy, "record", *options, "--output", WORK / "gil.txt", "--pid", loading.pid, stderr=subprocess.DEVNULL)
        cores = (sum(times()[:2]) - before) / (time.perf_counter() - start)
        loading.kill()
    held = sum(int(line.rpartition(" ")[2]) for line in (WORK / "gil.txt").read_text().splitlines())
    return round(held / (rate * seconds * cores), 3)


def gil_shares(args):
    found = {job: gil_share(im2rec("photos"), job) for job in ("recipe", "antialiased", "validation")}
    found["cached"] = gil_share(packed("photos", ".lmdb"), "antialiased", "cache")
    found["faces"] = gil_share(im2rec("faces"), "decode")
    found["DLoc"] = gil_share(dloc("matlab"), "decode", "batch=32")
    return found


def large(args):
    def mosaic(image):
        return Image.fromarray(np.tile(np.array(image.convert("RGB")), (12, 16, 1))[:3000, :4000])

    tree = derived("large", 32, mosaic, ".jpg")
    path = made("large.lmdb", lambda path: sh(*anyrec_command("pack", tree, path)))
    return against({"anyrec": ours(path, "resize", "batch=16")}, {"full decode": ("anyrec", "full_resize", tree)}, args)


def shards(args):
    """Processor seconds for sets of 1,000 and 10,000 shards of four samples, each from an empty cache."""
    found = {}
    for count in (1000, 10_000):
        remove(WORK / "cache", WORK / "sharded")
        found[count] = probe("shards", WORK / "sharded", count)
    return {"seconds": found, "ratios": {job: round(found[10_000][job] / found[1000][job], 1) for job in found[1000]}}


def containers(args):
    """Each format as its own tools write it, with a global shuffle. The peers shuffle as well as they can."""
    tree = pictures("faces")
    files = {
        suffix: made(
            f"other_faces.{suffix}", lambda path: sh(python_of("hub"), HERE / "make_containers.py", tree, path)
        )
        for suffix in ("tar", "zip", "parquet", "tfrecord")
    }
    own = {"folder": ours(tree, "decode")} | {name: ours(path, "decode") for name, path in files.items()}
    own |= {f"anyrec's {suffix}": ours(packed("faces", suffix), "decode") for suffix in (".tar", ".parquet")}
    others = {
        ".rec": ours(packed("faces", ".rec"), "decode"),
        "WebDataset": ("hub", "with_hub", "webdataset", files["tar"]),
        "ImageFolder": ("hub", "with_hub", "folder", tree),
        "datasets": ("hub", "with_hub", "datasets", files["parquet"]),
    }
    pairs = [(name, ".rec") for name in own]
    pairs += [("tar", "WebDataset"), ("folder", "ImageFolder"), ("parquet", "datasets")]
    return summary(race(own | others, args.turns), pairs)


def blocks(args):
    """Files of ten times the window."""
    path = packed("faces", ".rec")
    window = f"window={path.stat().st_size // 10}"
    with slow_server(path.parent):
        places = {"Parquet": packed("faces", ".parquet"), "S3": f"s3://bucket/{path.name}"}
        contenders = {name: ours(place, "decode", "blocks", window) for name, place in places.items()}
        contenders |= {f"{name}, global shuffle": ours(place, "decode", window) for name, place in places.items()}
        return against(contenders, {"local .rec": ours(path, "decode")}, args)


def cold(args):
    files = {".rec": packed("faces", ".rec"), "LMDB": packed("faces", ".lmdb")}
    # Its turns empty the page cache, so each warm contender reads a file of its own.
    copies = {
        name: made(f"copy{path.suffix}", lambda new, old=path: sh(*anyrec_command("convert", old, new)))
        for name, path in files.items()
    }
    contenders = {f"{name}, cold": ours(path, "decode", "cold") for name, path in copies.items()}
    contenders |= {f"{name}, warm": ours(path, "decode") for name, path in files.items()}
    return summary(race(contenders, args.turns), [(f"{name}, cold", f"{name}, warm") for name in files])


def arrays(layout, args):
    path = dloc(layout)
    contenders = {
        "anyrec": ours(path, "decode", "batch=32"),
        "anyrec, cache=True": ours(path, "decode", "batch=32", "cache"),
    }
    if args.usual_only:
        del contenders["anyrec, cache=True"]
    pairs = [(name, "original") for name in contenders]
    contenders["original"] = ("usual", "original_dloc", args.originals, path, 128 if layout == "matlab" else 16)
    return summary(race(contenders, args.turns), pairs)


def small_records(count, size=200):
    def make(path):
        record = struct.pack("<II", MAGIC, size) + bytes(range(size))
        with path.open("wb") as stream:
            for _ in range(count // 100_000):
                stream.write(record * 100_000)

    return made(f"small_{count}.rec", make)


def index(args):
    path, outputs = small_records(10**6), [WORK / "ours.idx", WORK / "theirs.idx"]
    contenders = {
        "anyrec": process_turn(10**6, *anyrec_command("index", path, outputs[0]), before=lambda: remove(outputs[0])),
        "rec2idx": process_turn(10**6, python_of("mxnet"), "-B", args.originals / "rec2idx.py", path, outputs[1]),
    }
    results = race(contenders, args.turns)
    if outputs[0].read_bytes() != outputs[1].read_bytes():
        sys.exit("the indexes differ")
    return summary(results, [("anyrec", "rec2idx")])


def pack(workload, args):
    tree, count = pictures(workload), sum(1 for _ in pictures(workload).glob("*/*"))
    target = WORK / "packed.lmdb"
    original = python_of("packer"), "-B", HERE / "contenders/original_packer.py", args.originals
    commands = {"anyrec": anyrec_command("pack", "--own-classes"), "original": original}
    contenders = {
        name: process_turn(count, *command, tree, target, before=lambda: remove(target))
        for name, command in commands.items()
    }
    return summary(race(contenders, args.turns), [("anyrec", "original")])


def convert(workload, args):
    """About 1.5 GB, so that the start of Python counts as little as it does on real data."""
    source, folder = tenfold(workload, ".rec") if workload != "arrays" else dloc_arrays(), WORK / "converted"

    def fresh():
        remove(folder)
        folder.mkdir()

    copy = "dd", f"if={source / 'data.mdb' if source.is_dir() else source}", f"of={folder}/a", "bs=8M", "conv=fsync"
    contenders, ends = {}, (".rec", ".lmdb", ".h5", ".mat")
    for end in ends:  # a copy's time depends on what ran before it, so a round has several
        contenders[f"copy before {end}"] = process_turn(1, *copy, before=fresh)
        contenders[f"to {end}"] = process_turn(1, *anyrec_command("convert", source, folder / f"a{end}"), before=fresh)
    results = race(contenders, args.turns)
    rounds = zip(*(results.pop(f"copy before {end}") for end in ends))
    results["copy"] = [{"rate": statistics.median(turn["rate"] for turn in copies)} for copies in rounds]
    return {
        "seconds": {name: round(1 / statistics.median(t["rate"] for t in turns), 1) for name, turns in results.items()},
        "ratios": {end: round(ratio(results, "copy", f"to {end}"), 2) for end in ends},
    }


def dloc_arrays():
    return made("arrays.lmdb", lambda path: sh(*anyrec_command("convert", dloc("matlab"), path)))


def remote(args):
    """Within the default window, neighbours share requests. With a small one, each sample takes its own."""
    path = packed("photos", ".rec")
    with slow_server(path.parent) as address:
        contenders = {
            f"{name}{label}": ours(f"{root}/{path.name}", "antialiased", *flags)
            for name, root in (("s3", "s3://bucket"), ("http", address))
            for label, flags in (("", []), (", small window", ["window=1"]))
        }
        return against(contenders, {"local": ours(path, "antialiased")}, args)


def probe(*arguments):
    """What a fresh process measures of itself."""
    command = [sys.executable, HERE / "contenders/probes.py", *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


def medians(turns):
    return {name: round(statistics.median(turn[name] for turn in turns), 3) for name in turns[0]}


def start(args):
    files = {"im2rec's .rec": im2rec("faces"), "LMDB": packed("faces", ".lmdb")}
    return {name: medians([probe("start", path) for _ in range(args.turns + 1)][1:]) for name, path in files.items()}


def keys(args):
    path = small_records(40 * 10**6, size=8)
    made(path.with_suffix(".idx").name, lambda index: sh(*anyrec_command("index", path, index)))
    sh(*anyrec_command("cache", "clear", path))
    return {"first open": probe("keys", path), "later": medians([probe("keys", path) for _ in range(args.turns)])}


def growth(args):
    """Each job as a whole process, on faces and on ten times as many."""
    found, target = {}, WORK / "grown.lmdb"
    for size, path in (("1x", packed("faces", ".rec")), ("10x", tenfold("faces", ".rec"))):
        sh(*anyrec_command("cache", "clear", path))
        found[size] = {
            "epoch": probe("epoch", path),
            "verify": probe("command", "verify", path),
            "convert": probe("command", "convert", path, target, "--overwrite"),
            "cache build": probe("command", "cache", "build", path),
        }
        sh(*anyrec_command("cache", "clear", path))
    remove(target)
    for suffix in (".tar", ".zip", ".parquet", ".tfrecord"):
        for size, copies in (("1x", 1), ("10x", 10)):
            path = WORK / f"grown{suffix}"
            sh(python_of("hub"), HERE / "make_containers.py", pictures("faces"), path, copies)
            found[size][f"first epoch, {suffix}"] = probe("epoch", path, "blocks")
            remove(path)
    for layout in ("matlab", "auto"):
        sh(*anyrec_command("cache", "clear", dloc(layout)))
        found[f"cache build, DLoc {layout}"] = probe("command", "cache", "build", dloc(layout))
    return found


def tenfold(workload, suffix):
    sources = [packed(workload, suffix)] * 10
    return made(
        f"tenfold_{workload}{suffix}", lambda path: sh(*anyrec_command("convert", *sources, path, "--renumber"))
    )


def summary(results, pairs):
    return {
        "rates": {name: round(statistics.median(turn["rate"] for turn in turns), 1) for name, turns in results.items()},
        "ratios": {f"{one} / {other}": round(ratio(results, one, other), 2) for one, other in pairs},
        "settings": {name: turns[-1]["setting"] for name, turns in results.items() if turns[-1].get("setting")},
        "peak_mb": {
            name: round(turns[-1]["peak_mb"])
            for name, turns in results.items()
            if name.startswith("anyrec") and "peak_mb" in turns[-1]
        },
    }


WORKS = {
    "faces": lambda args: loaders("faces", "decode", args),
    "photos": lambda args: loaders("photos", "antialiased", args),
    **{job: partial(recipe, job) for job in ("recipe", "augmented", "validation")},
    "segmentation": segmentation,
    "gil": gil,
    "gil-shares": gil_shares,
    "large": large,
    "shards": shards,
    "containers": containers,
    "blocks": blocks,
    "cold": cold,
    "dloc-matlab": lambda args: arrays("matlab", args),
    "dloc-auto": lambda args: arrays("auto", args),
    "index": index,
    "pack-faces": lambda args: pack("faces", args),
    "pack-masks": lambda args: pack("masks", args),
    "convert-arrays": lambda args: convert("arrays", args),
    "convert-photos": lambda args: convert("photos", args),
    "convert-faces": lambda args: convert("faces", args),
    "remote": remote,
    "start": start,
    "keys": keys,
    "growth": growth,
}
NEED_ORIGINALS = {"dloc-matlab", "dloc-auto", "index", "pack-faces", "pack-masks"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument(
        "--originals", type=Path, help="a folder with rec2idx.py, dloc_data_loader.py and package_segm_lmdb.py"
    )
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--usual-only", action="store_true", help="leave out the peers that take long to install")
    args = parser.parse_args()
    isolate()
    for work in args.works:
        if work in NEED_ORIGINALS and not args.originals:
            print(f"{work}: left out, as it needs --originals", file=sys.stderr)
            continue
        print(work, file=sys.stderr)
        result = json.dumps(WORKS[work](args), indent=1)
        (WORK / f"{work}.json").write_text(result)
        print(result)


if __name__ == "__main__":
    main()
