"""Small operations on arrays, which several packages use."""
