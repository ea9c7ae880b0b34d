"""Tables, migrations, uploaded files and logs. Internal."""
