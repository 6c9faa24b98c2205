"""How well f_c under class sampling agrees with the full softmax's: sampled_favoritism.py RUN.

One epoch of the run's training images goes through its last checkpoint, with nothing learnt.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

from lface_tf.runtime import start_tensorflow

start_tensorflow()
import tensorflow as tf  # noqa: E402

from lface_tf import FairClassMargin, load_model  # noqa: E402
from lface_tf.data.pipeline import Batches  # noqa: E402
from lface_tf.flags import parse  # noqa: E402
from lface_tf.training.plan import make_plan  # noqa: E402
from lface_tf.training.run import RunFolder  # noqa: E402
from lface_tf.training.settings import TrainConfig  # noqa: E402

run = RunFolder(Path(sys.argv[1]))
plan = make_plan(parse(TrainConfig, [f"--flagfile={run.flags}"])[0], run)
config, stored = plan.config, np.load(run.latest_checkpoint())
weights, embed = stored["head/class_weights"], tf.function(load_model(run.path).backbone)
batches = Batches(plan.training.data, plan.training.rows, config.image_size, config.batch_size)
epoch = [(embed(pixels), labels) for pixels, labels in batches.epoch(0)]

for reading in ("margin", "plain"):
    updates = {}
    for rate in (1.0, 0.3, 0.1):
        margin = 0.3 if config.margin is None else config.margin
        head = FairClassMargin(len(weights), config.scale, margin, reading, sample_rate=rate)
        head.build(weights.shape)
        head.class_weights.assign(weights)
        step = tf.function(head.training_loss)
        for embeddings, labels in epoch:
            step(embeddings, labels)
        update = updates[rate] = head.update_favoritism()
        full = updates[1.0]
        print(
            f"{reading}, rate {rate}: mean confidence {np.nanmean(update.confidence):.3f}, "
            f"Pearson {stats.pearsonr(update.f_c, full.f_c)[0]:.3f}, "
            f"Spearman {stats.spearmanr(update.f_c, full.f_c)[0]:.3f}, "
            f"mean change of d_c {np.abs(update.d_c - full.d_c).mean():.3f}"
        )
