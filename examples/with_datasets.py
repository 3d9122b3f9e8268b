"""A dataset streamed into Hugging Face `datasets`, with its pictures still encoded. Argument: a labelled dataset."""

import sys

import datasets

import anyrec


def samples(parts):
    for part in parts:
        for sample in part:
            yield sample | {"image": {"bytes": sample["image"], "path": None}}


ds = anyrec.open(sys.argv[1], mode="encoded")
features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=ds.classes))
parts = [ds[start::4] for start in range(4)]  # `datasets` shares a list out among its workers
stream = datasets.IterableDataset.from_generator(samples, features, gen_kwargs={"parts": parts})
print("labels:", sorted(row["label"] for row in stream), "size:", next(iter(stream))["image"].size)
