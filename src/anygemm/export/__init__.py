"""Write a quantised checkpoint that engines load, from one in floating point."""
