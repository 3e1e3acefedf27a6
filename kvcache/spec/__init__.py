"""What is stored: layouts, formats and positions."""
