"""From a source of faces to training batches: TFRecords and the input pipeline."""
