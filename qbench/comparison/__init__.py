"""`qbench compare`: writes the suite that ranks some candidates against a reference. It measures nothing itself."""
