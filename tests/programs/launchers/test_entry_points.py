"""Where backends' entry points are found."""

import zipfile

from aiocoll._backends import discovery


def test_folders_archives_and_eggs_are_read_and_the_first_copy_counts(tmp_path):
    def declaring(name):
        return f"[other]\nno = a:b\n\n[aiocoll.backends]\n# no = a:b\n{name} = {name} : B [x]\n"

    for folder, name in [
        ("site/plain-1.0.dist-info", "plain"),
        ("site/in_place.egg-info", "editable"),
        ("old-2.0-py3.11.egg/EGG-INFO", "egg"),
        ("later/plain-0.9.dist-info", "shadowed"),
    ]:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "entry_points.txt").write_text(declaring(name))
    with zipfile.ZipFile(tmp_path / "app.pyz", "w") as archive:
        archive.writestr("bare-1.dist-info/METADATA", "")
        archive.writestr("packed-3.dist-info/entry_points.txt", declaring("zipped"))
    (tmp_path / "no.zip").write_text("not an archive")

    path = ["missing", "no.zip", "site", "old-2.0-py3.11.egg", "app.pyz", "later"]
    found = discovery._scan(tuple(str(tmp_path / each) for each in path))
    sources = {"plain": "plain", "editable": "in_place", "egg": "old", "zipped": "packed"}
    assert found == {name: {f"{name} : B [x]": source} for name, source in sources.items()}
