"""A dataset as a Grain source. Argument: a labelled dataset."""

import sys

import grain

import anyrec

source = anyrec.open(sys.argv[1])
batches = grain.MapDataset.source(source).shuffle(seed=0).batch(4)
print("labels:", sorted(int(label) for batch in batches.to_iter_dataset() for label in batch["label"]))
