import errno
import os
import subprocess
import sys

import pytest

from quantkit.errors import OptionError
from quantkit.files import atomic_write, check_output

needs_posix = pytest.mark.skipif(os.name != "posix", reason="Needs POSIX permissions and links.")


@pytest.fixture
def earlier(tmp_path):
    (tmp_path / "out.onnx").write_text("earlier")
    return tmp_path / "out.onnx"


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_the_output_appears_only_when_it_is_complete(earlier):
    with atomic_write(earlier) as file:
        file.write(b"new")
        file.flush()
        assert earlier.read_text() == "earlier"
    assert contents(earlier.parent) == {"out.onnx": "new"}


def test_ctrl_c_keeps_the_earlier_output(earlier):
    with pytest.raises(KeyboardInterrupt), atomic_write(earlier) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert contents(earlier.parent) == {"out.onnx": "earlier"}


def test_a_full_disk_keeps_the_earlier_output_and_names_it(earlier, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*out\.onnx"), atomic_write(earlier) as file:
        file.write(b"new")
    assert contents(earlier.parent) == {"out.onnx": "earlier"}


@needs_posix
def test_a_kill_keeps_the_earlier_output(earlier):
    script = """
import os, sys
from quantkit.files import atomic_write
with atomic_write(sys.argv[1]) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, earlier]).returncode == -9
    assert earlier.read_text() == "earlier"


@needs_posix
def test_permissions_and_links_are_as_with_a_plain_write(earlier):
    link, fresh = earlier.with_name("link.onnx"), earlier.with_name("fresh.onnx")
    usual = earlier.stat().st_mode
    earlier.chmod(0o600)
    link.symlink_to(earlier)
    for path in (link, fresh):
        with atomic_write(path) as file:
            file.write(b"new")
    assert (link.is_symlink(), earlier.read_text(), earlier.stat().st_mode & 0o777) == (True, "new", 0o600)
    assert fresh.stat().st_mode == usual


@needs_posix
def test_never_over_an_input(earlier):
    soft, hard = earlier.with_name("soft"), earlier.with_name("hard")
    soft.symlink_to(earlier)
    hard.hardlink_to(earlier)
    for output, source in [(earlier, str(earlier)), (soft, earlier), (earlier, soft), (hard, earlier)]:
        with pytest.raises(OptionError, match="would overwrite the input"):
            check_output(output, [None, object(), source])


@needs_posix
def test_never_among_or_over_the_samples_of_a_folder(tmp_path):
    data, original = tmp_path / "data", tmp_path / "original.npz"
    data.mkdir()
    original.touch()
    (data / "a.npz").symlink_to(original)
    check_output(data / "model.onnx", [data])
    for output in (data / "outputs.npz", data / "photo.jpg", original):
        with pytest.raises(OptionError, match=r"among the samples|would overwrite"):
            check_output(output, [data])


@pytest.mark.parametrize(("name", "message"), [(".", "is a folder"), ("missing/out.onnx", "does not exist")])
def test_places_that_cannot_be_written(tmp_path, name, message):
    with pytest.raises(OptionError, match=message):
        check_output(tmp_path / name)
