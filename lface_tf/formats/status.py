"""What became of a photo, in the codes that the Python interface, files and an export share."""

from typing import NamedTuple

OK, NO_FACE, LOW_QUALITY = "ok", "no_face", "low_quality"
UNREADABLE, TOO_LARGE = "unreadable", "too_large"
# A gallery's answer where the largest face is not the one that was taken.
SEVERAL_FACES = "several_faces"
# The offset of a photo that is not ok, whose vector is zero. No score with it can be a match.
NO_MATCH = 100.0

# Release 0.2 stored a reason with no code. These are the ways in which its reasons began.
_STORED_REASONS = {
    "no face good enough": LOW_QUALITY,
    "no face": NO_FACE,
    "more than": TOO_LARGE,
    "too large": TOO_LARGE,
    "larger than": TOO_LARGE,
}


class Failure(NamedTuple):
    """Why a photo has no embedding: a code for programs, and a reason for people."""

    status: str
    reason: str

    @property
    def missed_face(self) -> bool:
        """Whether the file was sound, and it was the face that failed."""
        return self.status in (NO_FACE, LOW_QUALITY)

    @classmethod
    def of_stored_reason(cls, reason: str) -> "Failure":
        """For a file that release 0.2 wrote, and for nothing else."""
        codes = (code for start, code in _STORED_REASONS.items() if reason.startswith(start))
        return cls(next(codes, UNREADABLE), reason)
