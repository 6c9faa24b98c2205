"""Where 0.2 kept `lface_tf.gallery`."""
