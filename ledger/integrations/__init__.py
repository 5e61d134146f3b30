"""One module for each framework. Each is an extra, and none is imported until it is asked for."""
