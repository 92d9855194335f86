"""From torch code to a graph with no writes."""
