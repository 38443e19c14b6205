"""One module for each kind of output, with the metric by which its users judge it."""
