"""Jobs, which callers ask for, and builds, which workers run. Identical jobs share one build."""
