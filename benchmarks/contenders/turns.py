"""What every contender shares: the files of a workload, the crop, and answering the harness."""

import json
import math
import random
import sys
import time
from pathlib import Path

BATCH, SIZE = 256, 224


def listing(tree):
    """(relative path, label) in sorted order."""
    paths = sorted(path.relative_to(tree).as_posix() for path in Path(tree).glob("*/*"))
    classes = {name: label for label, name in enumerate(sorted({path.split("/")[0] for path in paths}))}
    return [(path, classes[path.split("/")[0]]) for path in paths]


def decode_with_opencv(data, crop):
    """Peers resize as they usually do, without antialiasing."""
    import cv2
    import numpy as np

    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    if not crop:
        return image
    height, width = image.shape[:2]
    for _ in range(10):
        area, ratio = height * width * random.uniform(0.08, 1), math.exp(random.uniform(-1, 1) * math.log(4 / 3))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            image = image[top : top + rows, left : left + columns]
            break
    return cv2.resize(image, (SIZE, SIZE))


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def serve(prepare, settings=(None,), before=lambda: None):
    """`prepare(setting)` gives a function that runs one turn and returns its number of samples."""

    def timed(turn):
        before()
        start = time.perf_counter()
        return turn() / (time.perf_counter() - start)

    def trial(setting):
        turn = prepare(setting)
        return max(timed(turn) for _ in range(3))

    best = max(settings, key=trial) if len(settings) > 1 else settings[0]
    turn = prepare(best)
    for _ in sys.stdin:
        print(json.dumps({"rate": timed(turn), "setting": best or "", "peak_mb": peak_megabytes()}), flush=True)
