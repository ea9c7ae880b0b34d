"""What every controller runs on: the work queue, effects and periodic tasks."""
