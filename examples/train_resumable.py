"""Distributed training that resumes exactly, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_resumable.py train.rec checkpoint.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import anyrec

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--global-batch", type=int, default=256)
parser.add_argument("--save-every", type=int, default=100, help="steps")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
ds = anyrec.open(args.data, mode="RGB")
ops = {"image": [anyrec.ops.RandomResizedCrop(32), anyrec.ops.RandomFlip()]}
batch_size = args.global_batch // dist.get_world_size()
loader = anyrec.torch.Loader(ds, batch_size, shuffle=True, ops=ops, world_size="auto", with_index=True, device=device)

model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(3072, ds.num_classes)).to(device))
optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
parts = {"model": model, "optimiser": optimiser, "loader": loader}
visits = torch.zeros(len(ds), dtype=torch.int32, device=device)  # only to show that no sample is missed or repeated
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    visits += saved["visits"] * (dist.get_rank() == 0)


def save():
    dist.all_reduce(total := visits.clone())
    if dist.get_rank() == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"visits": total}, draft := args.checkpoint.with_suffix(".tmp"))
        draft.replace(args.checkpoint)
        print(f"saved at sample {state['loader']['position']} of epoch {state['loader']['epoch']}", flush=True)


for epoch in range(loader.state_dict()["epoch"], args.epochs):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        real = ~batch.get("padding", torch.zeros_like(batch["label"], dtype=torch.bool))
        losses = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"], reduction="none")
        optimiser.zero_grad()
        (losses * real).mean().backward()
        optimiser.step()
        visits[batch["index"][real]] += 1
        if step % args.save_every == 0:
            save()
save()
dist.barrier()  # a rank that exits right after a collective can abort in gloo's threads
dist.destroy_process_group()
