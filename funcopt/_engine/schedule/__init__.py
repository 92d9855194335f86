"""From the graph to passes over memory, with bounded temporaries."""
