"""Trains each head for three steps, whole and in two parts: DATA OUTPUT REPLICAS FLAGS..."""

import sys

from quick_train import train

data, output, replicas, *flags = sys.argv[1:]
flags += [f"--data={data}", f"--cpu_replicas={replicas}", "--deterministic"]
heads = {
    name: [f"--head={name}"] for name in ("cosface", "magface", "adaface", "cifp", "mixfairface")
}
heads["sampled"] = ["--sample_rate=0.5", "--batch_size=8"]
heads["sampled_sgd"] = [*heads["sampled"], "--head=arcface", "--optimizer=sgd"]
heads["lookalike"] = ["--lookalike=0.2", "--batch_size=36"]  # Its first epoch ends at step 2.
for name, own in heads.items():
    pause = 2 if name == "lookalike" else 1
    for folder, step in (("whole", 3), ("parts", pause), ("parts", 3)):
        place = [f"--run_dir={output}/{folder}/{name}", f"--stop_at_step={step}"]
        assert train(*flags, *own, *place) == 0
