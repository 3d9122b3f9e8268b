"""Small files of sound and video, and trees of them."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile


def wave(seed, length=4000):
    """Values that 16 bits hold exactly."""
    return np.random.default_rng(seed).integers(-9000, 9000, length).astype(np.int16)


def sound_file(seed, kind="wav", length=4000):
    stream = io.BytesIO()
    soundfile.write(stream, wave(seed, length), 16000, format=kind)
    return stream.getvalue()


def video_file(seed, kind="mp4", codec="mpeg4"):
    av = pytest.importorskip("av")
    stream = io.BytesIO()
    with av.open(stream, "w", format=kind) as container:
        track = container.add_stream(codec, rate=10)
        track.width, track.height, track.pix_fmt = 48, 32, "yuv420p"
        for at in range(8):
            frame = np.full((32, 48, 3), 20 * at + seed, np.uint8)
            container.mux(track.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(track.encode())
    return stream.getvalue()


def tree(folder, kind, files):
    """Returns the path of a "folder", "tar" or "zip" of these files."""
    root = folder / "tree"
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    if kind == "folder":
        return root
    path = folder / f"tree.{kind}"
    with tarfile.open(path, "w") if kind == "tar" else zipfile.ZipFile(path, "w") as archive:
        add = archive.add if kind == "tar" else archive.write
        for name in files:
            add(root / name, name)
    return path


def hub_file(folder, feature, files):
    """Returns a Parquet file with the column `clip`."""
    column = [{"bytes": data, "path": f"{at}.bin"} for at, data in enumerate(files)]
    stated = json.dumps({"info": {"features": {"clip": {"_type": feature}}}})
    pq.write_table(pa.table({"clip": column}).replace_schema_metadata({"huggingface": stated}), folder / "hub.parquet")
    return folder / "hub.parquet"
