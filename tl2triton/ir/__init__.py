"""Tile IR (`expr`, `stmt`, `program`), lowered IR (`lowered`), and the algebra on indices."""
