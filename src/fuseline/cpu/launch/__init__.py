"""What surrounds the kernels: the entry, the schedule, the workspace and the thread pool."""
