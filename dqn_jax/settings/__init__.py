"""What a run is asked to be: fields, parsing, agents, recipes and flags. Imports no JAX."""
