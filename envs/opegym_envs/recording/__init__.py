"""Recording what any agent really did."""
