"""The studies: work made of many runs, with its tables and figures."""
