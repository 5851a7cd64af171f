"""Ways to damage a file."""

import os


def flip_a_byte(path, offset=100):
    """The default offset lies in the data that follows an image's superblock."""
    os.chmod(path, os.stat(path).st_mode | 0o200)
    with open(path, "r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


def damaged(data, chance, start=0, end=None):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        place = (
            chance.randrange(96)
            if chance.random() < 0.2
            else chance.randrange(start, end or len(data))
        )
        piece = chance.choice([chance.randbytes(1), b"\xff" * 4, bytes(4), chance.randbytes(8)])
        data[place : place + len(piece)] = piece
    return data
