"""What `delta` and `channel` have in common above their chunk kernels: the dispatch, and the decode kernel."""
