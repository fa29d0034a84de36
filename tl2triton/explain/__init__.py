"""What the compiler did to a program, as text or as a page."""
