"""What each call does, as a recipe that knows no shapes. native/plan/ applies a recipe to a call's tensors."""
