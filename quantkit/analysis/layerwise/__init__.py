"""The error of each layer: matched between the models, measured in isolation, and traced to the outputs."""
