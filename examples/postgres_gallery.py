"""A gallery's templates in PostgreSQL with pgvector, for more than one machine.

    pip install 'psycopg[binary]'
    postgres_gallery.py CONNECTION GALLERY MODEL --calibration FILE PHOTO...

It copies the gallery into a table, replacing what was there, and identifies the photos from it.
A person whom you erase from the gallery stays in the table until it is copied again.
"""

import argparse
import json

import psycopg

import lface_tf as lf


def copy(db: psycopg.Connection, gallery: lf.Gallery) -> None:
    names, templates = gallery.templates()
    with db.transaction():
        db.execute("CREATE EXTENSION IF NOT EXISTS vector")
        db.execute(
            """CREATE TABLE IF NOT EXISTS lface_templates (name text, v vector, shift real);
            ALTER TABLE lface_templates ADD COLUMN IF NOT EXISTS fingerprint text;
            TRUNCATE lface_templates"""
        )
        with db.cursor().copy("COPY lface_templates FROM STDIN") as table:
            for name, vector, offset in zip(names, *templates, strict=True):
                row = name, json.dumps(vector.tolist()), float(offset), templates.fingerprint
                table.write_row(row)


def nearest(db: psycopg.Connection, probe: lf.Templates) -> tuple[str | None, float | None]:
    """The person who scores highest. It is exact: an approximate index would miss some."""
    # <#> is minus the dot product.
    found = db.execute(
        """SELECT name, -(v <#> %s::vector) - (shift + %s) / 2 AS score, fingerprint
        FROM lface_templates ORDER BY score DESC LIMIT 1""",
        (json.dumps(probe.vectors[0].tolist()), float(probe.offsets[0])),
    ).fetchone()
    if found is None:
        return None, None
    name, score, fingerprint = found
    if fingerprint != probe.fingerprint:
        raise lf.LfaceError("The table's templates were made by another model or calibration.")
    return name, score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for positional in ("connection", "gallery", "model"):
        parser.add_argument(positional)
    parser.add_argument("--calibration", default="")
    parser.add_argument("--uncalibrated", action="store_true", help="as in `lface identify`")
    parser.add_argument("photos", nargs="+")
    arguments = parser.parse_args()
    lf.Gallery(arguments.gallery)  # A mistyped path is refused, and does not empty the table.
    model = lf.load_model(arguments.model).with_settings(arguments.calibration)
    with (
        lf.Gallery(
            arguments.gallery, model, create=False, uncalibrated=arguments.uncalibrated
        ) as gallery,
        psycopg.connect(arguments.connection, autocommit=True) as db,
    ):
        threshold = gallery.threshold  # An uncalibrated gallery refuses here, before any copy.
        copy(db, gallery)
        faces = model.embed_photos(arguments.photos)  # Or ask a served `embed_photos`.
        for row, (photo, status) in enumerate(zip(arguments.photos, faces.status, strict=True)):
            name, score = (
                nearest(db, faces.templates.take([row])) if status == "ok" else (None, None)
            )
            if score is None or score <= threshold:
                name = None
            print(json.dumps({"photo": photo, "status": status, "name": name, "score": score}))
