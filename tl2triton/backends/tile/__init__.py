"""The tile back end: whole-tile values and `tl.dot`, with layouts left to Triton. It serves any device."""
