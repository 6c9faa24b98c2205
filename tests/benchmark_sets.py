"""Small benchmarks in the layouts of the real ones. Each person is a pattern of colours."""

import pickle

import numpy as np
from PIL import Image
from samples import encoded, pattern, write

from lface_tf.faces.align import TEMPLATE

RACES = ("African", "Asian", "Caucasian", "Indian")
# In a loose photo, the 112 px crop has its corner here.
CORNER = (20, 10)
LANDMARKS = " ".join(f"{value:.4f}" for value in (TEMPLATE + CORNER).flat)


def face(person, number):
    """A 112 px crop, noisy enough that some pairs are decided wrongly."""
    own, noise = (pattern(seed, (112, 112)) for seed in (1000 + person, [person, number, 1]))
    # Levels are eight apart, so a test can undo the rounding of an alignment.
    return Image.blend(own, noise, 0.55).point(lambda level: level // 8 * 8 + 4)


def loose_photo(person, number):
    photo = Image.new("RGB", (240, 230), "grey")
    photo.paste(face(person, number), CORNER)
    return encoded(photo, "PNG", compress_level=0)


def pairs_of(people):
    """Each person makes a genuine pair, and then an impostor pair with the next person."""
    return [((p, 1), (other, 2)) for p in people for other in (p, people[p - people[0] - 1])]


def write_bin(path, people=range(17)):
    pairs = pairs_of(people)
    images = [encoded(face(*image), "PNG", compress_level=0) for pair in pairs for image in pair]
    return write(path, pickle.dumps((images, [a[0] == b[0] for a, b in pairs])))


def race_pairs(race):
    return pairs_of(range(10 * RACES.index(race), 10 * RACES.index(race) + 10))


def write_rfw(root):
    for race in RACES:
        lines, marks = [], []
        for (a, i), (b, j) in race_pairs(race):
            lines.append(f"m.{a}\t{i}\t{j}\n" if a == b else f"m.{a}\t{i}\tm.{b}\t{j}\n")
        for person, number in sorted({image for pair in race_pairs(race) for image in pair}):
            name = f"m.{person}/m.{person}_{number:04d}.jpg"
            write(root / "data" / race / name, loose_photo(person, number))
            marks.append(f"/test/data/{race}/{name} {person} {LANDMARKS}\n".replace(" ", "\t"))
        write(root / f"txts/{race}/{race}_pairs.txt", "".join(lines))
        write(root / f"txts/{race}/{race}_lmk.txt", "".join(marks))
    return root


def ijb_images(people=8):
    """Each image's person, number, template, medium and detector's score.

    A person has two templates. The first is a photo and a video of three frames.
    """
    layout = [(1, 0, 0), (2, 0, 1), (3, 0, 1), (4, 0, 1), (5, 1, 2)]
    return [
        (p, number, 100 + 7 * p + 1000 * side, 3 * p + medium, 0.95 - 0.2 * ((p + number) % 5))
        for number, side, medium in layout
        for p in range(people)
    ]


def ijb_pairs(people=8):
    return [(100 + 7 * a, 1100 + 7 * b, int(a == b)) for a, b in np.ndindex(people, people)]


def write_ijb(root, people=8, photos=True):
    faces, media = [], []
    for row, (person, number, template, medium, score) in enumerate(ijb_images(people), 1):
        if photos:
            write(root / f"loose_crop/{row}.jpg", loose_photo(person, number))
        faces.append(f"{row}.jpg {LANDMARKS} {score:.2f}\n")
        media.append(f"{row}.jpg {template} {medium}\n")
    write(root / "meta/ijbc_name_5pts_score.txt", "".join(faces))
    write(root / "meta/ijbc_face_tid_mid.txt", "".join(media))
    lines = "".join(f"{a} {b} {same}\n" for a, b, same in ijb_pairs(people))
    write(root / "meta/ijbc_template_pair_label.txt", lines)
    return root
