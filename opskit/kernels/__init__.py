"""What each operator computes on one element. Nothing here names a thread, stride or device."""
