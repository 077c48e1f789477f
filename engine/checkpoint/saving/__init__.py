"""A save in flight: the copy to host memory, the check for divergence, and the job that writes."""
