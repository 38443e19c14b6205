"""Every option, declared once for the command line, recipes and Python. Imports nothing heavy."""
