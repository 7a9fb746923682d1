"""`enginesmith build`: prepare, compile and verify a matrix of models, targets and options."""
