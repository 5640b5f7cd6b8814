import ctypes

names = ctypes.CDLL("build/libnames.so")


def test_length():
    assert all(names.parse_name(b"inject") == 6 for _ in range(10))
