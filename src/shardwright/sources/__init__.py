"""Sources list the inputs of a build and load them, one module for each kind of input."""
