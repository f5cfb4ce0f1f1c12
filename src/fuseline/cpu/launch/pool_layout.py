"""The words that the thread pool's generated code and its Python side share."""

# The pool's words. What different threads write is kept a pair of cache lines apart.
APART = 16
BUSY, NAP_LOCK, YIELD = range(3)
STATE, KERNEL, ARGUMENTS, UNITS, THREADS, SCRATCH, SCRATCH_STRIDE = range(APART, APART + 7)
RECORDS, RECORD_WORDS = 2 * APART, 2 * APART
# A thread's words.
NEXT_UNIT, END_UNIT = 0, 1
ASLEEP, WAKE_LOCK, POOL, NUMBER = range(APART, APART + 4)
# The state is a job's serial number, whether workers may still join it, and how many are inside.
INSIDE, OPEN, JOB = (1 << 16) - 1, 1 << 16, 1 << 17
