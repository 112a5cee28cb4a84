"""Bounds on what a file may ask of us. docs/safety.md lists them for users."""

HEADER_BYTES = 100_000_000
TEXT_BYTES = 100_000_000  # of JSON, of a log, or of one line; each is held in memory
TABLE_BYTES = 16 << 30  # and of standard input
PICKLE_BYTES = 2 << 30
NESTING = 100
ENTRIES = 5_000_000
DIMENSIONS = 32
ITEM_BYTES = 16 << 20
LOGGED_NUMBERS = 10_000_000  # of a training log, or of one completion's candidates
LOGGED_NODES = 100_000  # of llama.cpp's log; a model of 100 layers has about 5,000

# Deflate tops out near 1032:1, which a tensor of zeros reaches. Data that must be held in
# memory gets a far lower ratio.
INFLATION = 1100
INFLATION_IN_MEMORY = 100
INFLATION_FREE_BYTES = 64 << 20
# Zeros take next to no room in zstd, and none in Zarr or HDF5. So a whole input may stand for
# this much more than the ratio gives.
FREE_BYTES = 4 << 30

# Views can repeat their storage (stride 0) and containers can be referred to many times.
REPEATED_ELEMENTS = 1 << 32
SHARING_FACTOR = 100
SHARING_FREE_NODES = 200_000
FOLDER_VISITS = 100
