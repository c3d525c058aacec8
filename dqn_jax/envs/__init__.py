"""Environments: their spaces, and batches of them that can be brought back exactly."""
