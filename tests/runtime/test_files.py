import os
import stat

import pytest

import ckiree as ck
from ckiree.runtime.files import read_bytes, write_atomically


def test_a_failed_save_leaves_the_old_file(tmp_path, python):
    path = tmp_path / "k.vmfb"
    path.write_text("old")
    script = f"""
        import resource, ckiree as ck
        kernel = ck.load("tests/data/format_1.vmfb")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            kernel.save({str(path)!r})
        except ck.ArgumentError as error:
            print(error)
    """
    assert python(script) == f"cannot write {path}: File too large"
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_file_keeps_its_permissions_and_its_links(tmp_path, mode):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (b"new", mode, True)


@pytest.mark.parametrize("action", [read_bytes, lambda path: write_atomically(path, b"")], ids=["read", "write"])
@pytest.mark.parametrize("path", [None, 3, "", "a\0b", "loop", "absent/file", "x" * 300], ids=range(7))
def test_a_bad_path_is_refused(tmp_path, monkeypatch, action, path):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    with pytest.raises(ck.CkireeError, match="path|cannot"):
        action(path)
    assert os.listdir() == ["loop"]


def test_the_limit_holds_for_files_and_for_streams(tmp_path):
    (tmp_path / "file").write_bytes(bytes(3 << 20))
    assert len(read_bytes(tmp_path / "file", 3 << 20)) == 3 << 20
    for path in (tmp_path / "file", "/dev/zero"):
        with pytest.raises(ck.ArgumentError, match="larger than 2 MiB"):
            read_bytes(path, (3 << 20) - 1)
