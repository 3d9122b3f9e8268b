"""`package_segm_lmdb.py` on the libraries of its time. Arguments: its folder, a tree, and the database."""

import glob
import os
import sys

folder, tree, target = sys.argv[1:]
sys.path.insert(0, folder)

from package_segm_lmdb import package_lmdb  # noqa: E402

files = glob.glob(f"{tree}/*/*")
package_lmdb(target, len(files) * 5130240, files, [os.path.relpath(file, tree) for file in files])
