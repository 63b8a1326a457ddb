"""Where backends' entry points are found."""

import sys
import zipfile

from third_party import declare

import aiocoll


def test_folders_archives_and_eggs_are_read_and_the_first_copy_counts(tmp_path, monkeypatch):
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
    sources = {"plain": "plain", "editable": "in_place", "egg": "old", "zipped": "packed"}
    installed = aiocoll.backends().keys()
    # With a rival for its name, a backend's reason tells where it comes from.
    declare(tmp_path / "rival", **dict.fromkeys(sources, "a:B"))
    monkeypatch.setattr(sys, "path", [*(str(tmp_path / it) for it in [*path, "rival"]), *sys.path])
    found = aiocoll.backends()
    assert found.keys() - installed == sources.keys()
    for name, source in sources.items():
        assert f"claimed by {source} ({name} : B [x]) and third_party (a:B)." in found[name].reason
