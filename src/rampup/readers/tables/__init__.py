"""The one reader of users' tables. `table.read_table` is its door."""
