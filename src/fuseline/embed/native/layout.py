"""The words of a library's records."""

LIBRARY, FAILURE, WEIGHTS = "library.shared", "library.failure", "library.weights"

MUTEX_WORDS = 8  # A `pthread_mutex_t` takes at most 48 bytes, and starts as zeros.

# What all the handles share. `MAPPING` is the memory that holds the placed weights, which start at `PLACED`.
LOCK = 0
HANDLES, LEVEL, MAPPING, PLACED, WATCHES_FORKS = range(MUTEX_WORDS, MUTEX_WORDS + 5)
LIBRARY_WORDS = WATCHES_FORKS + 1

# A handle starts with a lock too. Its state's descriptors follow these words, and then its tables of links.
THREADS, FORM, STATE = range(MUTEX_WORDS, MUTEX_WORDS + 3)

# A level, and one of its programs. Both are constant.
PLACEMENTS, PLACEMENT_COUNT, PLACED_BYTES, LINKS, LINK_COUNT, PROGRAMS = range(6)
ENTRY, RELEASE, TABLE, FORM_BEFORE, FORM_AFTER = range(5)
PROGRAM_WORDS = 5
