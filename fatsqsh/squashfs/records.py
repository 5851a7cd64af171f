"""The fixed-size records of the tables, as the reader and the writer both need them."""

from struct import Struct

METADATA_BLOCK = 8192
PLAIN_METADATA = 0x8000  # in a metadata block's length
PLAIN_BLOCK = 1 << 24  # in a data block's length
XATTR_ELSEWHERE = 0x100  # in an xattr's prefix: the value is a reference to another's

LONGEST_NAME = 256
LONGEST_RUN = 256  # a listing is made of runs of entries, each under one RUN_HEAD
UNSTORED_ENTRIES = 3  # added to a directory's size for "." and "..", which its listing omits

U16 = Struct("<H")
U32 = Struct("<I")
U64 = Struct("<Q")

INODE = Struct("<4H2I")  # type, mode, uid index, gid index, mtime, number
SMALL_DIRECTORY = Struct("<IIHHI")  # block, links, size, offset, parent
LARGE_DIRECTORY = Struct("<4IHHI")  # links, size, block, parent, index count, offset, xattrs
SMALL_FILE = Struct("<4I")  # start, fragment, offset, size
LARGE_FILE = Struct("<3Q4I")  # start, size, sparse, links, fragment, offset, xattrs

DIRECTORY_INDEX = Struct("<3I")  # position in the listing, block, length of the name - 1
RUN_HEAD = Struct("<3I")  # entries - 1, block of their inodes, first inode number
ENTRY = Struct("<HhHH")  # inode's offset, its number less the run's, kind, length of the name - 1

FRAGMENT = Struct("<QII")  # start, length, unused
XATTR_TABLE = Struct("<QII")  # start of the pairs, number of sets, unused
XATTR_SET = Struct("<QII")  # reference, number of pairs, size
XATTR_NAME = Struct("<HH")  # prefix, length
