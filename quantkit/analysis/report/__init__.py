"""A comparison as sentences, tables, charts and a page."""
