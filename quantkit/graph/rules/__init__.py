"""The built-in rewrite rules, one a file. Each registers itself when the rewriter imports it."""
