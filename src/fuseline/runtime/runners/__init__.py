"""What lies behind a `Model` once its source has been read: one `Runner` for each way of being called."""
