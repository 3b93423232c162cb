"""Plans as plain data, and what they know of a GPU. Nothing here needs one."""
