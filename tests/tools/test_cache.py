def test_clear_deletes_only_the_caches_own_entries(ckiree, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("CKIREE_CACHE_DIR", str(folder))
    assert ckiree("cache") == f"{folder}: 0 kernels, 0.00 MiB of at most 1024 MiB\n"
    assert "deleted 0 kernels" in ckiree("cache clear") and not folder.exists()
    ckiree("compile reduce --shape 3,41 --target cpu -o cache/mine.vmfb")
    (folder / f"{'a' * 64}.vmfb").write_bytes(bytes(3 << 20))
    (folder / f"{'b' * 64}.vmfb").mkdir()
    (folder / f"{'c' * 64}.vmfb").symlink_to("mine.vmfb")
    (folder / "notes.txt").touch()
    assert "2 kernels, 3.0" in ckiree("cache show")
    assert "deleted 2 kernels, 3.0" in ckiree("cache clear")
    assert sorted(path.name[:5] for path in folder.iterdir()) == ["bbbbb", "ccccc", "mine.", "notes"]
