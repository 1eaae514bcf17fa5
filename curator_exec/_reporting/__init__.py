"""Results and progress, and the forms in which a user sees them."""
