"""What every controller runs on: its base class, effects and the result of a pass."""
