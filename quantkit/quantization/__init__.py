"""From a normalized float graph to a QDQ file."""
