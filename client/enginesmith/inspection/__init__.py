"""`enginesmith inspect`: what can be said of a model or a bundle without building or running it."""
