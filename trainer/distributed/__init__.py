"""Starting, joining and signalling the processes of a job, which are called ranks."""

STORE_VARIABLE = "OFAX_RENDEZVOUS_FILE"
"""The ranks that `launch` starts meet through this file, and so open no port to meet."""
