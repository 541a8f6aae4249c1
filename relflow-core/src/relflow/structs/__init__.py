"""The values that pass between the runtime, the network and a datatype."""
