"""One method a module, each with `fit(faces)` and `load(settings, arrays)`. Both give a formula."""
