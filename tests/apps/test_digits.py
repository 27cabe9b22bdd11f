"""The demo that a new user runs first."""

import tarfile

from apps.digits import demo


def test_the_demo_classifies_held_out_digits(tmp_path, capsys):
    archive = tmp_path / "build" / "digits.tar"
    demo.main(archive)
    assert "197 of 200 held-out digits" in capsys.readouterr().out
    assert tarfile.is_tarfile(archive)
