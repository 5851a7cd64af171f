from native._abi import NUMPY_ABI


def describe():
    return f"compiled for NumPy's ABI {NUMPY_ABI:#x}"
