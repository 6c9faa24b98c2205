"""A gallery's templates in PostgreSQL with pgvector, for more than one machine.

    pip install 'psycopg[binary]'
    postgres_gallery.py CONNECTION GALLERY MODEL [--calibration FILE] PHOTO...

It copies the gallery into a table, replacing what was there, and identifies the photos from it.
"""

import argparse
import json

import psycopg

import lface_tf as lf


def copy(db: psycopg.Connection, gallery: lf.Gallery) -> None:
    names, templates = gallery.templates()
    with db.transaction():
        db.execute("CREATE EXTENSION IF NOT EXISTS vector")
        db.execute("CREATE TABLE IF NOT EXISTS lface_templates (name text, v vector, shift real)")
        db.execute("TRUNCATE lface_templates")
        with db.cursor().copy("COPY lface_templates FROM STDIN") as table:
            for name, vector, offset in zip(names, *templates, strict=True):
                table.write_row((name, json.dumps(vector.tolist()), float(offset)))


def nearest(db: psycopg.Connection, vector: list[float], offset: float) -> list[tuple[str, float]]:
    """The two people who score highest. It is exact: an approximate index would miss some."""
    # <#> is minus the dot product.
    return db.execute(
        """SELECT name, max(-(v <#> %s::vector) - (shift + %s) / 2) AS score
        FROM lface_templates GROUP BY name ORDER BY score DESC LIMIT 2""",
        (json.dumps(vector), offset),
    ).fetchall()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for positional in ("connection", "gallery", "model"):
        parser.add_argument(positional)
    parser.add_argument("--calibration", default="")
    parser.add_argument("photos", nargs="+")
    arguments = parser.parse_args()
    model = lf.load_model(arguments.model).with_settings(arguments.calibration)
    with (
        lf.Gallery(arguments.gallery, model) as gallery,
        psycopg.connect(arguments.connection, autocommit=True) as db,
    ):
        copy(db, gallery)
        faces = model.embed_photos(arguments.photos)  # Or ask a served `embed_photos`.
        rows = zip(arguments.photos, faces.status, *faces.templates, strict=True)
        for photo, status, vector, offset in rows:
            name = score = None
            if status == "ok":
                name, score = nearest(db, vector.tolist(), float(offset))[0]
                name = name if score > gallery.threshold else None
            print(json.dumps({"photo": photo, "status": status, "name": name, "score": score}))
