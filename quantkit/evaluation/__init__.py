"""The one scorer: kinds of output, task metrics and the grade."""
