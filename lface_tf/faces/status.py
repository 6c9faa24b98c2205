"""What became of a photo, in the words that the Python interface and an export share."""

from lface_tf.formats import images

OK, NO_FACE, UNREADABLE, TOO_LARGE = "ok", "no_face", "unreadable", "too_large"
LOW_QUALITY = "low_quality"
# It begins as a missed face's reason does, so that an audit counts it by group with those.
POOR = f"{images.NO_FACE} good enough"
# The offset of a photo that is not ok, whose vector is zero. No score with it can be a match.
NO_MATCH = 100.0


def status_of(error: images.BadImage) -> str:
    if isinstance(error, images.TooLarge):
        return TOO_LARGE
    if str(error).startswith(images.NO_FACE):
        return LOW_QUALITY if str(error).startswith(POOR) else NO_FACE
    return UNREADABLE
