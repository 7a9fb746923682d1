"""Running each build in a fresh process, which may crash, leak or hang without harming the worker."""
