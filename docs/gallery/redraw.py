"""Run the examples, and keep a small copy of each one's picture here.

python docs/gallery/redraw.py [NAME ...]
"""

import contextlib
import runpy
import sys
import tempfile
from pathlib import Path

from PIL import Image

GALLERY = Path(__file__).resolve().parent
EXAMPLES = GALLERY.parents[1] / "examples"

names = sys.argv[1:] or [picture.stem for picture in sorted(GALLERY.glob("*.png"))]
sys.argv[1:], sys.path[0] = [], str(EXAMPLES)
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    for name in names:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        picture = Image.open(f"{name}.png").convert("RGB")
        picture.thumbnail((900, 720), Image.Resampling.LANCZOS)
        picture.quantize(128, Image.Quantize.FASTOCTREE).save(
            GALLERY / f"{name}.png", optimize=True
        )
