"""`lf.study`: several methods through `train`, `calibrate`, `evaluate` and `compare`."""
