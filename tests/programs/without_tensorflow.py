"""Uses an imported model in every way that needs no TensorFlow, which cannot be imported here."""

import os
import signal
import sys
from pathlib import Path

import lface_tf as lf
from lface_tf.cli import main

sys.modules.update(tensorflow=None, keras=None)
folder, photos, scratch = map(Path, sys.argv[1:])
pair = sorted(photos.glob("p000/*"))[:2]
model = lf.load_model(folder).with_settings(quality_gate=False)
assert model.embed_photos(pair[0]).ok.all()
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(int(not model.embed_photos(pair[0]).ok.all()))
assert os.waitpid(child, 0)[1] == 0

shared = f"--model={folder}", "--noquality_gate"
images, gallery = f"--images={photos}", f"--gallery={scratch}/g.db"
for command, *arguments in (
    ("verify", "--threshold=-1", *map(str, pair)),
    ("embed", images, f"--output={scratch}/e.npz"),
    ("calibrate", images, "--fmr=0.1", "--method=isolation", f"--output={scratch}/c.npz"),
    ("evaluate", images, "--align=none", "--bootstrap=0", f"--output={scratch}/audit"),
    ("enroll", "--uncalibrated", images, gallery),
    ("identify", "--uncalibrated", gallery, str(pair[0])),
):
    assert main([command, *shared, *arguments]) == 0, command
assert "ml_dtypes" not in sys.modules
print("done")
