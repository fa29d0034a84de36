"""The lowered IR, which every back end writes and the code generator prints."""
