"""Runs, verifies and times one convolution that is given as a command line of MIOpenDriver's."""
