"""What a module asks for, apart from any schedule: expressions, and the records made of them."""
