"""The back ends, which turn passes into something that runs. Each is imported when first used."""
