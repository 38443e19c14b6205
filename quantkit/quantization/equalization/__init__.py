"""Channel factors that let one scale serve a whole tensor."""
