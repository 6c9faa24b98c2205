"""From a folder of photos to an audit and a verification: audit_and_verify.py MODEL PHOTOS OUTPUT.

MODEL is `sface`, an .onnx file or a model's folder. PHOTOS holds <person>/<photo>.
"""

import sys
from pathlib import Path

import numpy as np

import lface_tf as lf

source, photos, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
if Path(source).is_dir():
    model = lf.load_model(source)
else:
    model = lf.import_model(source, output=output / "model", overwrite=True)

paths = np.array(sorted(photos.glob("*/*")))
faces = model.embed_photos(paths.tolist())
print(f"{faces.ok.sum()} of {len(faces)} photos have a usable face.")
paths, embeddings = paths[faces.ok], faces.embeddings[faces.ok]
people = [path.parent.name for path in paths]

# With attributes, pass groups={"name": mask, ...} for each group's rates.
result = lf.audit(embeddings, people, fmr=0.01)
result.save(output / "audit")
print(result)

# The audit's threshold suits people like these. `lf.calibrate` sets one on a cohort of others.
model = model.with_settings(threshold=result.threshold)
for other in (paths[1], paths[-1]):
    found = model.verify(paths[0], other)
    print(f"{people[0]} and {other.parent.name}: score {found.score:.2f}, match {found.match}")
