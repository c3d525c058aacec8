"""Speed beside the peers, on the same work, measured in turn."""
