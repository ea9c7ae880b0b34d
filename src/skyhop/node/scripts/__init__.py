"""The POSIX sh that runs on a node. `boot.script` reads it, and drops comment lines and indentation."""
