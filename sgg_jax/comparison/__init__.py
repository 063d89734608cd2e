"""Several models over several seeds, with error bars."""
