"""`qbench explain`: where a scheme does its damage."""
