"""A folder for each operator: public functions, `operators` (their descriptions), `plan` and `reference`."""
