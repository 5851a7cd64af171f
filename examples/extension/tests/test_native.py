import native


def test_the_extension_knows_its_numpy():
    assert native.NUMPY_ABI > 0
