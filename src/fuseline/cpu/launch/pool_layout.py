"""The words that the thread pool's generated code and whatever starts the pool share. All begin as zero."""

MOST_THREADS = 256
APART = 16  # What different threads write is kept a pair of cache lines apart.

# The pool's words that seldom change. `WORKERS` counts those whose records are ready, `CORES` is how many threads may
# run at once, and `CROWD` is how many callers there have lately been at once.
NAP_LOCK, YIELD, WORKERS, CORES, CROWD = range(5)
# Only callers touch these: how many are in a kernel, and how many kernels in a row have found fewer than the crowd.
CALLERS, CALM = range(APART, APART + 2)

# A share of a job's units. There are two for each worker, since a team of one worker has its caller too.
NEXT_UNIT, END_UNIT = range(2)
SHARES, SHARE_WORDS = 2 * APART, APART

# A worker's record, by its number from 0. It waits on the first cache line, which brings the job with it.
STATE, KERNEL, ARGUMENTS, SCRATCH, TEAM_SHARES, TEAM_SIZE, PLACE, LEAST_CLAIM = range(8)
IS_TAKEN, IS_ASLEEP, WAKE_LOCK, POOL, NUMBER = range(APART, APART + 5)
RECORDS, RECORD_WORDS = SHARES + 2 * MOST_THREADS * SHARE_WORDS, 2 * APART
IDLE, OFFERED, WORKING, DISMISSED = range(4)

POOL_WORDS = RECORDS + MOST_THREADS * RECORD_WORDS
