"""Request latency: which group answers faster, by how much, and in which phase."""
