"""The margin heads. `labellessface` is the paper, and `base` is what every head shares.

This package needs only Keras and NumPy, and runs on TensorFlow, PyTorch and JAX.
"""
