"""What a user asks for: tasks, resources and config, parsed and validated. Internal."""
