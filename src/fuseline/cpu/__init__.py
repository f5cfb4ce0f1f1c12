"""Native code for CPUs: the vector builder, kernel generators and the thread pool."""
