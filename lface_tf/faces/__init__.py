"""From a photo to a crop: decoding, finding the face and aligning it."""
