"""What every operation shares: one way to compile, to launch, to keep plans and to meet torch."""
