"""Arrays in, arrays out: the compiled core, its dispatch and the plain-torch references. Private to qbench."""
