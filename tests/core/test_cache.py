from advjax.core import cache


def test_any_damage_to_an_entry_is_a_miss(tmp_path):
    path = tmp_path / "entry"
    assert cache.read_entry(path) is None
    cache.write_entry(path, b"content")
    assert cache.read_entry(path) == b"content"
    stored = path.read_bytes()
    for index, byte in enumerate(stored):
        assert cache.decode_entry(stored[:index]) is None
        assert cache.decode_entry(stored[:index] + bytes([byte ^ 1]) + stored[index + 1 :]) is None
