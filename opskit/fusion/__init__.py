"""Where pickles of format 1 look for fused functions."""
