"""What every controller runs on: its base class, the work queue, effects and the result of a pass."""
