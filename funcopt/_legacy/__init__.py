"""All that exists only so that the state of earlier releases loads."""
