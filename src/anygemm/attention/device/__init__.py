"""Device code that the attention kernels and the cache's kernels share."""
